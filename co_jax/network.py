"""A Flax module made into a function of raw pixels."""

import contextlib
import dataclasses
import functools
import inspect
from typing import Any

import chex
import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct, traverse_util

from co_jax.errors import UserError, require
from co_jax.hardware import Precision
from co_jax.models.calls import call_arguments, mode_arguments, modes
from co_jax.models.nnx_model import NNXModel
from co_jax.ops.keys import derive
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

    @property
    def is_built_in(self) -> bool:
        kind = type(self.module)
        return kind.__module__.startswith("co_jax.") and kind is not NNXModel

    def init(self, key: Array, image_shape: tuple[int, ...]) -> PyTree:
        """The variables: `params`, and `batch_stats` if the module has batch norm.

        Args:
            key: A JAX random key.
            image_shape: (height, width, channels).
        """

        def initial(train: bool) -> PyTree:
            module, call = self._call(jnp.zeros((1, *image_shape)), train, key if train else None)
            return module.init(key, *call.args, **call.kwargs)

        variables = initial(False)
        if self.is_built_in or isinstance(self.module, NNXModel):
            return variables
        # A layer that only training calls, such as a second head, has weights too.
        in_training = jax.eval_shape(lambda: initial(True))
        has_more = len(jax.tree.leaves(in_training)) > len(jax.tree.leaves(variables))
        return self._without_sown(initial(True) if has_more else variables, image_shape)

    def _without_sown(self, variables: PyTree, image_shape: tuple[int, ...]) -> PyTree:
        """A collection that grows with each pass, or with the batch, is an output and not state."""

        def after_a_pass(given: PyTree) -> PyTree:
            images = jnp.zeros((2, *image_shape))
            return self.apply(given, images, train=True, key=jax.random.key(0))[1]

        shapes = functools.partial(jax.tree.map, jnp.shape)
        after = jax.eval_shape(after_a_pass, variables)
        sown = [name for name in after if shapes(after[name]) != shapes(variables[name])]
        kept = {name: each for name, each in variables.items() if name not in sown}
        try:
            jax.eval_shape(after_a_pass, kept) if sown else None
        except flax.errors.FlaxError:
            raise UserError(
                f"The model's variables in {sown[0]!r} change their shape as it is called, so they "
                "cannot be saved. Keep what depends on the batch out of them."
            ) from None
        return kept

    def _call(
        self, inputs: Array, train: bool, key: Array | None
    ) -> tuple[nn.Module, inspect.BoundArguments]:
        """A module that takes no mode as an argument may have it as a field."""
        module = self.module
        taken = mode_arguments(type(module))
        fields: dict[str, Any] = {
            name: None if taken else value  # `nn.merge_param` takes one of the two
            for name, value in modes(train).items()
            if isinstance(vars(module).get(name, ""), bool | None) and (name in taken or not taken)
        }
        module = module.clone(**fields) if fields else module
        return module, call_arguments(module, inputs, train, key)

    def apply(
        self, variables: PyTree, images: Array, *, train: bool, key: Array | None = None
    ) -> tuple[Array, PyTree]:
        """Float32 logits, and the collections other than `params` as this pass leaves them."""
        logits, updated = self._pass(variables, images, train, key)
        require(
            isinstance(logits, jax.Array),
            f"The model returns a {type(logits).__name__}. It must return the logits alone.",
        )
        return logits.astype(jnp.float32), updated

    def intermediates(
        self, variables: PyTree, images: Array, *, train: bool, key: Array | None = None
    ) -> dict[str, Array]:
        _, seen = self._pass(variables, images, train, key, capture_intermediates=True)
        calls = traverse_util.flatten_dict(seen["intermediates"]).items()
        outputs = {"/".join(path[:-1]): each[-1] for path, each in calls if path[-1] == "__call__"}
        return {name: x for name, x in outputs.items() if name and isinstance(x, jax.Array)}

    def _pass(
        self, variables: PyTree, images: Array, train: bool, key: Array | None, **options: Any
    ) -> tuple[Any, PyTree]:
        chex.assert_rank(images, 4)
        module, call = self._call(self.normalised(images), train, key)
        return module.apply(
            variables,
            *call.args,
            **call.kwargs,
            mutable=[name for name in variables if name != "params"],
            # Linen draws from `params` for any stream that it is not given.
            rngs=None if key is None else {"dropout": key, "params": derive(key, "other streams")},
            **options,
        )

    def check_trainable(self, variables: PyTree, image_shape: tuple[int, ...]) -> None:
        """Refuses a model that would train as it is evaluated, or that could not be saved."""
        idle: dict[str, bool] = {}

        def watch(call: Any, arguments: Any, named: Any, context: Any) -> Any:
            layer = context.module
            name = "deterministic" if isinstance(layer, nn.Dropout) else "use_running_average"
            has_modes = (
                isinstance(layer, nn.Dropout | nn.BatchNorm) and getattr(layer, "rate", 1) > 0
            )
            if has_modes and context.method_name == "__call__":
                given = getattr(layer, name), named.get(name), *arguments[1:2]
                idle["/".join(layer.path)] = any(each is True for each in given)
            return call(*arguments, **named)

        def in_training(given: PyTree) -> PyTree:
            images = jnp.zeros((2, *image_shape))
            return self.apply(given, images, train=True, key=jax.random.key(0))

        module = self.module
        if not mode_arguments(module.graph.kind if isinstance(module, NNXModel) else type(module)):
            with nn.intercept_methods(watch):
                jax.eval_shape(in_training, variables)
        require(
            not (idle and all(idle.values())),
            f"The model's {next(iter(idle), '')} would never enter training mode. Give the model's "
            "__call__ an argument `train`, and pass that on.",
        )
        require(
            not any(
                jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in jax.tree.leaves(variables)
            ),
            "The model keeps a random key as a variable. Keep its jax.random.key_data instead.",
        )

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

    is_one_value = True  # as a method's field, it has no settings

    def __call__(self, images: Array) -> Array:
        network = self.network.with_fields(dtype=DTYPES[self.precision])
        with products_in(self.precision):
            return network.apply(self.variables, images, train=False)[0]

    def intermediates(self, images: Array) -> dict[str, Array]:
        """Each layer's output, by its path, such as `layer1_0/conv1`.

        Args:
            images: NHWC, in [0, 1].
        """
        with products_in("float32"):
            return self.network.intermediates(self.variables, images, train=False)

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
