"""Random crops, flips, Cutout and CutMix. All but the resized crop happen on the device."""

from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp

from co_jax.errors import require_fraction, require_positive
from co_jax.ops.keys import derive
from co_jax.types import Array, Batch, View


@dataclass(frozen=True)
class Augmentation:
    """Pads with zeros and crops to size, mirrors half the images, and blacks out a square."""

    padding: int = 0
    flip: bool = False
    cutout: int = 0  # the square's side, in pixels
    # If set, the host first cuts at least this share out of the original image, and resizes that.
    resized_crop: float | None = None
    cutmix: float = 0.0  # the chance that an image then gets a box of another; see `cut_mix`

    def __post_init__(self) -> None:
        require_positive(self, "resized_crop")
        require_fraction(self, "resized_crop", "cutmix")

    def __call__(self, key: Array, images: Array) -> Array:
        chex.assert_rank(images, 4)
        if view := self.view(key, images.shape):
            sides = (self.padding, self.padding)
            images = view.read(jnp.pad(images, [(0, 0), sides, sides, (0, 0)]))
        return _cut_out(derive(key, "cutout"), images, self.cutout) if self.cutout else images

    def view(self, key: Array, batch_shape: tuple[int, ...]) -> View | None:
        """Where the crop and the flip take each pixel from, if there is either."""
        if not (self.padding or self.flip):
            return None
        count, height, width, _ = batch_shape
        crop_key, flip_key = jax.random.split(key)
        top, left = jax.random.randint(crop_key, (2, count, 1), 0, 2 * self.padding + 1)
        is_mirrored = jax.random.bernoulli(flip_key, shape=(count,))[:, None] & self.flip
        columns = left + jnp.arange(width)
        return View(top + jnp.arange(height), jnp.where(is_mirrored, columns[:, ::-1], columns))


def _boxes(key: Array, images: Array, sides: tuple[Array | int, Array | int]) -> Array:
    """A mask of one box in each image. Its centre is any pixel, so part of it may lie outside."""

    def covered(key: Array, size: int, side: Array | int) -> Array:
        first = jax.random.randint(key, (len(images), 1), 0, size) - side // 2
        return (jnp.arange(size) >= first) & (jnp.arange(size) < first + side)

    rows, columns = map(covered, jax.random.split(key), images.shape[1:3], sides)
    return rows[:, :, None, None] & columns[:, None, :, None]


def _cut_out(key: Array, images: Array, side: int) -> Array:
    """DeVries and Taylor's."""
    return jnp.where(_boxes(key, images, (side, side)), 0, images)


def cut_mix(key: Array, batch: Batch, classes: int, chance: float) -> Batch:
    """Yun et al.'s: a box of uniform area shows the image before, whose class gets that share."""
    images, labels, indices = batch
    area, draw = jax.random.uniform(derive(key, "area"), (2, len(images), 1))
    scale = jnp.sqrt(area) * (draw < chance)
    height, width = ((scale * size).astype(jnp.int32) for size in images.shape[1:3])
    boxes = _boxes(derive(key, "place"), images, (height, width))
    share, own = jnp.mean(boxes, axis=(1, 2), dtype=jnp.float32), jax.nn.one_hot(labels, classes)
    targets = own + share * (jnp.roll(own, 1, axis=0) - own)
    return Batch(jnp.where(boxes, jnp.roll(images, 1, axis=0), images), targets, indices)
