"""A Flax module made into a function of raw pixels."""

import contextlib
import dataclasses
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct

from co_jax._core.hardware import Precision
from co_jax.types import Array, Classifier, PyTree

DTYPES = {"float32": jnp.float32, "bfloat16": jnp.bfloat16}


@dataclasses.dataclass(frozen=True)
class Network:
    """Any Linen module called as `module(images, train=...)`, behind its input normalisation."""

    module: nn.Module
    mean: tuple[float, ...] = (0.0,)
    deviation: tuple[float, ...] = (1.0,)

    def with_fields(self, **values: Any) -> "Network":
        """Sets those of the fields that the module has, such as `num_classes` and `dtype`."""
        known = {field.name for field in dataclasses.fields(self.module)}
        updates = {name: value for name, value in values.items() if name in known}
        return dataclasses.replace(self, module=self.module.clone(**updates))

    def init(self, key: Array, image_shape: tuple[int, ...]) -> PyTree:
        """The variables: `params`, and `batch_stats` if the module has batch norm."""
        return self.module.init(key, jnp.zeros((1, *image_shape)), train=False)

    def apply(
        self, variables: PyTree, images: Array, *, train: bool, key: Array | None = None
    ) -> tuple[Array, PyTree]:
        """Float32 logits, and the collections other than `params` as this pass leaves them."""
        chex.assert_rank(images, 4)
        logits, updated = self.module.apply(
            variables,
            (images - jnp.array(self.mean)) / jnp.array(self.deviation),
            train=train,
            mutable=[name for name in variables if name != "params"],
            rngs=None if key is None else {"dropout": key},
        )
        return logits.astype(jnp.float32), updated

    def classifier(self, variables: PyTree) -> "TrainedClassifier":
        return TrainedClassifier(self.with_fields(dtype=jnp.float32), variables)


@struct.dataclass
class TrainedClassifier:
    """A network on its running statistics, in true float32 unless `in_precision` says otherwise.

    It is a pytree, so `jax.jit` takes its weights as arguments and compiles once for all weights.
    """

    network: Network = struct.field(pytree_node=False)
    variables: PyTree
    precision: Precision = struct.field(pytree_node=False, default="float32")

    def __call__(self, images: Array) -> Array:
        network = self.network.with_fields(dtype=DTYPES[self.precision])
        with products_in(self.precision):
            return network.apply(self.variables, images, train=False)[0]


def products_in(precision: Precision) -> contextlib.AbstractContextManager[None]:
    """Makes products of float32 arrays exact, or leaves them to the device: TF32 on a GPU."""
    return jax.default_matmul_precision("highest" if precision == "float32" else "bfloat16")


def in_precision(classifier: Classifier, precision: Precision) -> Classifier:
    """Only a network's types can be set. Any other function is left to `products_in`."""
    if isinstance(classifier, TrainedClassifier):
        return dataclasses.replace(classifier, precision=precision)
    return classifier
