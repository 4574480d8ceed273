"""Layers that start and behave as PyTorch's do.

Each computes in the type of its input, and keeps its parameters and statistics in float32.
"""

import functools
import itertools
import math
from typing import Literal, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from co_jax.errors import choose
from co_jax.models.convolution import convolve
from co_jax.types import Array

_POOLED = (0, 1, 2)  # the axes that batch norm averages over


def _uniform(fan_in: int) -> nn.initializers.Initializer:
    """PyTorch's default, for kernels and biases alike."""
    bound = fan_in**-0.5
    return lambda key, shape, dtype=jnp.float32: jax.random.uniform(
        key, shape, dtype, -bound, bound
    )


class Activation(nn.Module):
    """A module rather than a function, so that `nn.intercept_methods` can watch or replace it."""


class ReLU(Activation):
    def __call__(self, x: Array) -> Array:
        return nn.relu(x)


class SiLU(Activation):
    def __call__(self, x: Array) -> Array:
        return nn.silu(x)


class GELU(Activation):
    def __call__(self, x: Array) -> Array:
        return nn.gelu(x, approximate=False)


ActivationName: TypeAlias = Literal["relu", "silu", "gelu"]


def activation(name: str) -> type[Activation]:
    return choose("activation", name, {"relu": ReLU, "silu": SiLU, "gelu": GELU})


def max_pool(x: Array) -> Array:
    """3×3 at stride 2. As in PyTorch, a tie's gradient goes to the first, and a NaN wins.

    The gradient of `nn.max_pool` is a scatter, for which a GPU's deterministic kernels sort.
    """
    count, height, width, channels = x.shape
    padded = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=-jnp.inf)
    shifted = [
        lax.slice(padded, (0, i, j, 0), (count, i + height, j + width, channels), (1, 2, 2, 1))
        for i, j in itertools.product(range(3), repeat=2)
    ]
    best, winner = shifted[0], jnp.zeros(shifted[0].shape, jnp.int8)
    for place, values in enumerate(shifted[1:], 1):
        wins = (values > best) | jnp.isnan(values)
        best, winner = jnp.where(wins, values, best), jnp.where(wins, place, winner)
    return lax.select_n(winner, *shifted)  # so the backward pass needs only a byte for each


def average_pool(x: Array) -> Array:
    """2×2 at stride 2. Unlike `nn.avg_pool`'s, its gradient fuses with its neighbours."""
    count, height, width, channels = x.shape
    return x.reshape(count, height // 2, 2, width // 2, 2, channels).mean((2, 4))


class Conv(nn.Module):
    """A square convolution, padded equally on all sides. At stride 2, "SAME" would not be."""

    features: int
    size: int = 3
    stride: int = 1
    padding: int = 1
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (self.size, self.size, x.shape[-1], self.features)
        initializer = _uniform(math.prod(shape[:-1]))
        kernel = self.param("kernel", initializer, shape).astype(x.dtype)
        y = convolve(x, kernel, self.stride, self.padding)
        if self.use_bias:
            y += self.param("bias", initializer, (self.features,)).astype(x.dtype)
        return y


class Dense(nn.Module):
    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        initializer = _uniform(x.shape[-1])
        kernel = self.param("kernel", initializer, (x.shape[-1], self.features))
        bias = self.param("bias", initializer, (self.features,))
        return x @ kernel.astype(x.dtype) + bias.astype(x.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _moments(x: Array, in_one_pass: bool) -> tuple[Array, Array]:
    """Each channel's mean and biased variance."""
    if not in_one_pass:
        mean = x.mean(_POOLED)
        return mean, jnp.square(x - mean).mean(_POOLED)
    # Taken about one of the values, since E[x²] - E[x]² loses its digits to a large mean.
    pivot = x[0, x.shape[1] // 2, x.shape[2] // 2]
    offset, square = (x - pivot).mean(_POOLED), jnp.square(x - pivot).mean(_POOLED)
    return pivot + offset, jnp.maximum(square - jnp.square(offset), 0)


@_moments.defjvp
def _moments_jvp(
    in_one_pass: bool, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    # The variance does not move with the mean; autodiff would spend a pass to find that zero.
    (x,), (dx,) = primals, tangents
    mean, var = _moments(x, in_one_pass)
    return (mean, var), (dx.mean(_POOLED), 2 * ((x - mean) * dx).mean(_POOLED))


class BatchNorm(nn.Module):
    """PyTorch's batch norm. Unlike Linen's, its running variance is the unbiased one."""

    momentum: float = 0.1  # the weight of the new batch
    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        shape = x.shape[-1:]
        scale = self.param("scale", nn.initializers.ones, shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, shape, jnp.float32)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        running_var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)

        precise = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        mean, var = running_mean.value, running_var.value
        is_half = x.dtype != precise.dtype  # which means an accelerator
        if train:
            mean, var = _moments(precise, is_half)  # it fuses the two sums, and a CPU does not
            if self.is_mutable_collection("batch_stats") and not self.is_initializing():
                count = math.prod(x.shape[:-1])
                unbiased = var * (count / max(count - 1, 1))
                running_mean.value += self.momentum * (mean - running_mean.value)
                running_var.value += self.momentum * (unbiased - running_var.value)
        factor = scale * lax.rsqrt(var + self.epsilon)
        if train and is_half:
            # The mean's gradient then follows from the bias's, with no pass of its own over x.
            fixed = lax.stop_gradient(mean)
            mean, bias = fixed, bias - (mean - fixed) * factor
        return ((precise - mean) * factor + bias).astype(x.dtype)
