"""Dropout that fades as training goes on, after Vivek and Babu (2020)."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from co_jax.errors import require, require_positive
from co_jax.learner import Learner
from co_jax.methods.adversarial import Adversarial
from co_jax.models.layers import Activation
from co_jax.norms import ALL_NORMS
from co_jax.ops.keys import derive
from co_jax.types import Array, Batch, PyTree, Scalar, Statistics


def drop(key: Array, activations: Array, rate: Scalar) -> Array:
    """Drops whole channels of a feature map, and single units of a vector."""
    shape = (len(activations), *[1] * (activations.ndim - 2), activations.shape[-1])
    scale = jax.random.bernoulli(key, 1 - rate, shape) / (1 - rate)
    return activations * scale.astype(activations.dtype)


@contextlib.contextmanager
def dropout_after_every_relu(key: Array, rate: Scalar) -> Iterator[None]:
    """Each activation of each pass made in this context gets a mask of its own."""
    calls = 0

    def intercept(call: Callable[..., Array], args: Any, kwargs: Any, context: Any) -> Array:
        nonlocal calls
        output = call(*args, **kwargs)
        if not (isinstance(context.module, Activation) and context.method_name == "__call__"):
            return output
        calls += 1
        return drop(jax.random.fold_in(key, calls), output, rate)

    with nn.intercept_methods(intercept):
        yield
    require(calls, "Scheduled dropout needs a model whose ReLUs are co_jax.models.layers.ReLU().")


@dataclass(frozen=True)
class ScheduledDropout(Adversarial):
    """The rate falls linearly from `rate` to 0, which it reaches at the fraction `until`."""

    rate: float = 0.5
    until: float = 0.5

    norms = ALL_NORMS

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.rate < 1, f"rate must be at least 0 and below 1, not {self.rate}.")
        require_positive(self, "until")

    def step(
        self, key: Array, learner: Learner, state: PyTree, batch: Batch, epsilon: Scalar
    ) -> tuple[Learner, PyTree, Statistics]:
        rate = self.rate * jnp.maximum(0, 1 - learner.progress / self.until)
        with dropout_after_every_relu(derive(key, "dropout"), rate):
            learner, state, statistics = super().step(key, learner, state, batch, epsilon)
        return learner, state, statistics | {"dropout_rate": rate}
