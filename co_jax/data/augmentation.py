"""Random crops and flips, on the device."""

from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp

from co_jax._core.images import per_image
from co_jax.types import Array


@dataclass(frozen=True)
class Augmentation:
    """Pads with zeros and crops back to size, then mirrors half of the images."""

    padding: int = 0
    flip: bool = False

    def __call__(self, key: Array, images: Array) -> Array:
        chex.assert_rank(images, 4)
        crop_key, flip_key = jax.random.split(key)
        if self.padding:
            images = _crop(crop_key, images, self.padding)
        if self.flip:
            mirrored = per_image(jax.random.bernoulli(flip_key, shape=images.shape[:1]), images)
            images = jnp.where(mirrored, images[:, :, ::-1], images)
        return images


def _crop(key: Array, images: Array, padding: int) -> Array:
    count, height, width, _ = images.shape
    padded = jnp.pad(images, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    top, left = jax.random.randint(key, (2, count, 1), 0, 2 * padding + 1)
    pick = jax.vmap(lambda image, rows, columns: image[rows[:, None], columns])
    return pick(padded, top + jnp.arange(height), left + jnp.arange(width))
