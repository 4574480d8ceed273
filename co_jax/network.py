"""A Flax module made into a function of raw pixels."""

import contextlib
import dataclasses
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct, traverse_util

from co_jax._core.calls import mode_arguments
from co_jax._core.hardware import Precision
from co_jax._core.keys import derive
from co_jax.errors import require
from co_jax.models.nnx_model import NNXModel
from co_jax.types import Array, Classifier, PyTree

DTYPES = {"float32": jnp.float32, "bfloat16": jnp.bfloat16}


@dataclasses.dataclass(frozen=True)
class Network:
    """Any Linen module behind its input normalisation.

    Attributes:
        module: Called on NHWC images, with `train=` or its like if it takes that.
        mean: Of each channel, or one for all. It is subtracted from the pixels.
        deviation: Likewise. It then divides them.
    """

    module: nn.Module
    mean: tuple[float, ...] = (0.0,)
    deviation: tuple[float, ...] = (1.0,)

    def with_fields(self, **values: Any) -> "Network":
        """Sets those of the fields that the module has, such as `num_classes` and `dtype`."""
        known = {field.name for field in dataclasses.fields(self.module)}
        updates = {name: value for name, value in values.items() if name in known}
        return dataclasses.replace(self, module=self.module.clone(**updates))

    def init(self, key: Array, image_shape: tuple[int, ...]) -> PyTree:
        """The variables: `params`, and `batch_stats` if the module has batch norm.

        Args:
            key: A JAX random key.
            image_shape: (height, width, channels).
        """
        images = jnp.zeros((1, *image_shape))
        return self.module.init(key, images, **mode_arguments(self.module, train=False))

    def apply(
        self, variables: PyTree, images: Array, *, train: bool, key: Array | None = None
    ) -> tuple[Array, PyTree]:
        """Float32 logits, and the collections other than `params` as this pass leaves them."""
        chex.assert_rank(images, 4)
        logits, updated = self.module.apply(
            variables,
            self.normalised(images),
            **mode_arguments(self.module, train),
            mutable=[name for name in variables if name != "params"],
            # Linen draws from `params` for any stream that it is not given.
            rngs=None if key is None else {"dropout": key, "params": derive(key, "other streams")},
        )
        require(
            isinstance(logits, jax.Array),
            f"The model returns a {type(logits).__name__}. It must return the logits alone.",
        )
        return logits.astype(jnp.float32), updated

    def normalised(self, images: Array) -> Array:
        return (images - jnp.array(self.mean)) / jnp.array(self.deviation)

    def classifier(self, variables: PyTree) -> "TrainedClassifier":
        """The network with these weights, in evaluation mode.

        Args:
            variables: From `init`, or from training.
        """
        return TrainedClassifier(self.with_fields(dtype=jnp.float32), variables)


@struct.dataclass
class TrainedClassifier:
    """A network on its running statistics, in true float32 unless `in_precision` says otherwise.

    It is a pytree, so `jax.jit` takes its weights as arguments and compiles once for all weights.
    Call it on NHWC images in [0, 1] for their logits.

    Attributes:
        network: The module and its normalisation.
        variables: The module's `params`, and other collections such as `batch_stats`.
    """

    network: Network = struct.field(pytree_node=False)
    variables: PyTree
    precision: Precision = struct.field(pytree_node=False, default="float32")

    def __call__(self, images: Array) -> Array:
        network = self.network.with_fields(dtype=DTYPES[self.precision])
        with products_in(self.precision):
            return network.apply(self.variables, images, train=False)[0]

    def intermediates(self, images: Array) -> dict[str, Array]:
        """Each layer's output, by its path, such as `layer1_0/conv1`.

        Args:
            images: NHWC, in [0, 1].
        """
        module, inputs = self.network.module, self.network.normalised(images)
        with products_in("float32"):
            if isinstance(module, NNXModel):
                return module.layer_outputs(self.variables, inputs)
            modes = mode_arguments(module, train=False)
            _, seen = module.apply(self.variables, inputs, capture_intermediates=True, **modes)
        calls = traverse_util.flatten_dict(seen["intermediates"]).items()
        outputs = {"/".join(path[:-1]): each[-1] for path, each in calls if path[-1] == "__call__"}
        return {name: x for name, x in outputs.items() if name and isinstance(x, jax.Array)}

    def as_nnx(self) -> Any:
        """The trained NNX model in evaluation mode, behind its normalisation.

        It is an `nnx.Sequential` that takes images in [0, 1]. `layers[-1]` is your own module.
        """
        from flax import nnx

        module = self.network.module
        require(isinstance(module, NNXModel), "The model is not an NNX module. Use `variables`.")
        assert isinstance(module, NNXModel)
        return nnx.Sequential(self.network.normalised, module.restored(self.variables))


def products_in(precision: Precision) -> contextlib.AbstractContextManager[None]:
    """Makes products of float32 arrays exact, or leaves them to the device: TF32 on a GPU."""
    return jax.default_matmul_precision("highest" if precision == "float32" else "bfloat16")


def in_precision(classifier: Classifier, precision: Precision) -> Classifier:
    """Only a network's types can be set. Any other function is left to `products_in`."""
    if isinstance(classifier, TrainedClassifier):
        return dataclasses.replace(classifier, precision=precision)
    return classifier
