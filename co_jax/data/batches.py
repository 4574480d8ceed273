"""Which images train, which are held out, and in what order they come."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from co_jax.data.dataset import Dataset
from co_jax.data.pictures import Pictures
from co_jax.errors import require
from co_jax.ops.images import to_unit_range
from co_jax.ops.keys import key_for
from co_jax.types import Array, Batch

SAMPLED_BYTES = 2**26  # of images that must be decoded for their channels' statistics


class Examples(NamedTuple):
    """uint8 images, their labels and their positions in the data set, on the host or a device."""

    pixels: np.ndarray | Array
    labels: np.ndarray | Array
    positions: np.ndarray | Array

    def batch(self, places: Array) -> Batch:
        pixels, labels, positions = (jnp.asarray(each)[places] for each in self)
        return Batch(to_unit_range(pixels), labels, positions)

    def first(self, count: int | None) -> "Examples":
        return Examples(*(each[:count] for each in self))


class StreamedBatch(NamedTuple):
    """What a stream puts on the devices: one batch's pixels, and every label and position."""

    pixels: Array  # padded to fill every device
    labels: Array
    positions: Array


class Selection(NamedTuple):
    """Some images of a data set, not yet copied or decoded."""

    pictures: Pictures
    labels: np.ndarray
    positions: np.ndarray

    @classmethod
    def of(
        cls, images: np.ndarray | Pictures, labels: np.ndarray, positions: Any = slice(None)
    ) -> "Selection":
        every = np.arange(len(labels), dtype=np.int32)
        return cls(Pictures.of(images).part(positions), labels[positions], every[positions])

    def examples(self, count: int | None = None) -> Examples:
        return Examples(*(each[:count] for each in self))


def default_validation(train_examples: int) -> int:
    return min(1000, max(1, train_examples // 5))


def hold_out(dataset: Dataset, validation: int) -> tuple[Selection, Selection]:
    """The images to train on, and `validation` others from the training set.

    The choice is scattered, as a user's file may be sorted by class. It ignores the seed, so that
    a fork never trains on its parent's validation images. RandomState's stream never changes.
    """
    count = len(dataset.train_labels)
    require(
        validation < count,
        f"`validation={validation}` leaves none of the {count} training images. Lower it.",
    )
    order = np.random.RandomState(0).permutation(count)
    kept, held = np.sort(order[validation:]), order[:validation]
    images, labels = dataset.train_images, dataset.train_labels
    return Selection.of(images, labels, kept), Selection.of(images, labels, held)


def epoch_order(seed: Array, epoch: Array, examples: int, batch_size: int) -> Array:
    """A row of indices for each batch of an epoch. The last is filled by wrapping round."""
    order = jax.random.permutation(key_for(seed, epoch, "order"), examples)
    return jnp.resize(order, (-(-examples // batch_size), batch_size))


def channel_statistics(
    pixels: np.ndarray | Pictures,
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and deviation in [0, 1], to the four places that papers quote."""
    if isinstance(pixels, Pictures):
        count = max(SAMPLED_BYTES * len(pixels) // pixels.nbytes, 1)
        pixels = pixels[np.random.RandomState(0).permutation(len(pixels))[:count]]
    levels = np.arange(256) / 255
    means, deviations = [], []
    for channel in np.moveaxis(pixels, -1, 0):
        # In pieces, as bincount widens its input eightfold.
        counts = sum(np.bincount(p.ravel(), minlength=256) for p in np.array_split(channel, 64))
        mean = np.average(levels, weights=counts)
        deviation = np.sqrt(np.average((levels - mean) ** 2, weights=counts))
        means.append(round(float(mean), 4))
        deviations.append(round(float(deviation), 4) or 1.0)
    return tuple(means), tuple(deviations)
