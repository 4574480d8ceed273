"""Arithmetic on batches of images, one image at a time."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from co_jax.types import Array, PyTree


def to_unit_range(pixels: Array) -> Array:
    """uint8 pixels as float32 in [0, 1]."""
    return jnp.minimum(pixels.astype(jnp.float32) / 255, 1.0)


def rows(images: Array) -> Array:
    return images.reshape(len(images), -1)


def per_image(values: Array, images: Array) -> Array:
    """One value per image, shaped to broadcast against `images`."""
    return values.reshape(values.shape + (1,) * (images.ndim - 1))


def joined(batches: Sequence[PyTree], count: int) -> PyTree:
    """The first `count` images' values, from batches on the host or on the device."""

    def join(*parts: Array) -> Array:
        return parts[0].__array_namespace__().concat(parts)[:count]

    return jax.tree.map(join, *batches)


def keep_in_range(delta: Array, images: Array) -> Array:
    """Shortens `delta` where images + delta would leave [0, 1]."""
    return jnp.clip(delta, -images, 1 - images)


def length(images: Array) -> Array:
    """L2 lengths, with a zero rather than NaN derivative at zero."""
    squared = jnp.sum(rows(images) ** 2, axis=1)
    return jnp.where(squared == 0, 0.0, jnp.sqrt(jnp.where(squared == 0, 1.0, squared)))


def largest(images: Array) -> Array:
    """L∞ lengths."""
    pixels = rows(images)
    return jnp.maximum(pixels.max(axis=1), -pixels.min(axis=1))  # a CPU is slow at max(abs)


def _rescaled(images: Array) -> tuple[Array, Array]:
    """Each image over its largest value, and its length then, which is never zero.

    The squares of a confident model's gradients would underflow in float32.
    """
    scale = largest(jax.lax.stop_gradient(images))
    scaled = images / per_image(jnp.where(scale == 0, 1.0, scale), images)
    return scaled, jnp.maximum(length(scaled), 0.5)


def direction(images: Array) -> Array:
    """Each image at unit L2 length; zero stays zero."""
    scaled, lengths = _rescaled(images)
    return scaled / per_image(lengths, images)


def inner(first: Array, second: Array) -> Array:
    """The inner product of each pair."""
    return jnp.einsum("ni,ni->n", rows(first), rows(second), precision="highest")


def cosine(first: Array, second: Array) -> Array:
    """The cosine of each pair, and 0 where either is zero."""
    (a, a_length), (b, b_length) = _rescaled(first), _rescaled(second)
    return inner(a, b) / (a_length * b_length)


def is_nonzero(images: Array) -> Array:
    return jnp.any(rows(images) != 0, axis=1)


def masked_mean(values: Array, mask: Array) -> Array:
    """The mean where `mask` holds, and 0 if it holds nowhere."""
    return jnp.sum(jnp.where(mask, values, 0)) / jnp.maximum(jnp.sum(mask), 1)
