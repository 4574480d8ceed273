"""A data set in the one form that the library uses, and the way there from users' arrays."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from co_jax.data.pictures import Pictures, check_image_size, check_resizable
from co_jax.data.resizing import Resizing
from co_jax.errors import UserError, require
from co_jax.host import host_memory

MAX_BYTES = 16 * 2**30  # about 90 times CIFAR-10
MAX_CLASSES = 100_000
FAINT = 16  # grey levels; rounding to them takes much of a range that is narrower

Split = tuple[np.ndarray, np.ndarray]  # images and labels


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Images are uint8 and NHWC. Labels are int32, from 0 to `num_classes` - 1.

    Data that serves only to evaluate has empty training arrays. The images of a folder, and any
    that were resized, are decoded only when they are indexed; `np.asarray` gives them all.
    """

    train_images: np.ndarray | Pictures
    train_labels: np.ndarray
    test_images: np.ndarray | Pictures
    test_labels: np.ndarray
    num_classes: int
    class_names: tuple[str, ...]

    @functools.cached_property
    def digest(self) -> str:
        """SHA-256 of the arrays alone, so every edition of a data set has the same one.

        Of files, it is of their contents and the size that they are shown at, and not their names.
        """
        digest = hashlib.sha256()
        for array in (self.train_images, self.train_labels, self.test_images, self.test_labels):
            digest.update(str(array.shape).encode())
            if isinstance(array, Pictures):
                digest.update(array.digest.encode())
            else:
                digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def at_size(self, size: int | None) -> "Dataset":
        """With square images of that side, or as it is for None."""
        check_image_size(size)
        if size is None or self.test_images.shape[1:3] == (size, size):
            return self
        check_resizable(self.test_images.shape)
        if size not in self._resized:
            self._resized[size] = self.shown(image_shape=(size, size, self.test_images.shape[-1]))
        return self._resized[size]

    def with_resizing(self, resizing: Resizing | None) -> "Dataset":
        """With a pretrained model's way of bringing images to their size, or for None the usual."""
        is_resized = isinstance(self.test_images, Pictures)
        return (
            self.shown(own_resizing=resizing) if is_resized and resizing != self.resizing else self
        )

    @property
    def resizing(self) -> Resizing | None:
        return getattr(self.test_images, "own_resizing", None)

    def shown(self, **fields: Any) -> "Dataset":
        """With those fields of `Pictures` set in both splits."""
        train, test = (
            dataclasses.replace(Pictures.of(each), **fields)
            for each in (self.train_images, self.test_images)
        )
        return dataclasses.replace(self, train_images=train, test_images=test)

    @functools.cached_property
    def _resized(self) -> dict[int, "Dataset"]:
        """So that a digest is computed once."""
        return {}


def check_size(size: int) -> None:
    """Takes a size that a file declares, before anything of that size is allocated."""
    if size > MAX_BYTES:
        raise UserError(
            f"It holds {size / 2**30:,.1f} GiB or more, past the limit of "
            f"{MAX_BYTES / 2**30:g} GiB. Pass a smaller data set."
        )
    if size > host_memory():
        raise UserError(
            f"It holds {size / 2**30:,.1f} GiB or more, and this machine's memory is smaller. "
            "Pass a smaller data set."
        )


def from_arrays(
    train: Split | None, test: Split, class_names: Sequence[str] | None = None
) -> Dataset:
    """Converts what has one meaning, and refuses what is ambiguous or wrong."""
    training = None if train is None else _as_split("training", *train)
    test_images, test_labels = _as_split("test", *test)
    train_images, train_labels = training or (test_images[:0], test_labels[:0])
    if train_images.shape[1:] != test_images.shape[1:]:
        raise UserError(
            f"Training images have shape {train_images.shape[1:]} and test images "
            f"{test_images.shape[1:]}. Give both one size."
        )
    if class_names is None:
        # Test images alone may be any part of a data set. The model then says what the classes are.
        count = _count_classes(train_labels) if training else max(int(test_labels.max()) + 1, 2)
        class_names = [str(label) for label in range(count)]
    if len(class_names) < 2:
        raise UserError("It has only one class. A classifier needs two or more.")
    for name, labels in (("training", train_labels), ("test", test_labels)):
        if labels.max(initial=0) >= len(class_names):
            raise UserError(
                f"The {name} label {labels.max()} is out of range: "
                f"the classes are 0 to {len(class_names) - 1}."
            )
    return Dataset(
        train_images, train_labels, test_images, test_labels, len(class_names), tuple(class_names)
    )


def as_dataset(data: Any) -> Dataset:
    """From a `Dataset`, which is checked, or from four arrays."""
    if isinstance(data, Dataset) and isinstance(data.test_images, Pictures):
        return data  # only the library makes those
    names = data.class_names if isinstance(data, Dataset) else None
    if isinstance(data, Dataset):
        data = data.train_images, data.train_labels, data.test_images, data.test_labels
    is_sequence = isinstance(data, tuple | list)
    if is_sequence and len(data) == 2 and all(isinstance(each, tuple | list) for each in data):
        data = *data[0], *data[1]  # as Keras gives them
    require(
        is_sequence and len(data) == 4,
        f"A {type(data).__name__} is not data. Pass a name, a path, a co_jax.data.Dataset, or "
        "(train_images, train_labels, test_images, test_labels).",
    )
    train_images, train_labels, test_images, test_labels = map(np.asarray, data)
    try:
        return from_arrays((train_images, train_labels), (test_images, test_labels), names)
    except UserError as error:
        raise UserError(f"Cannot use the data. {error}") from None


def _as_split(name: str, images: np.ndarray, labels: np.ndarray) -> Split:
    if images.size == 0:
        raise UserError(f"It has no {name} images. Save some under that name.")
    images = _as_pixels(name, channels_last(name, images))
    labels = as_labels(name, labels)
    if len(images) != len(labels):
        raise UserError(
            f"It has {len(images)} {name} images but {len(labels)} labels. Give one label each."
        )
    return images, labels


def channels_last(name: str, images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        return images[..., None]
    if images.ndim != 4:
        raise UserError(
            f"The {name} images have shape {images.shape}. "
            "Reshape them to (N, H, W, C), (N, C, H, W) or (N, H, W)."
        )
    _, first, middle, last = images.shape
    # Each clue is a pair: for channels first, and for channels last. The first to differ decides.
    for is_first, is_last in (
        (first in (1, 3), last in (1, 3)),
        (first <= 4, last <= 4),
        (middle == last, first == middle),
    ):
        if is_first != is_last:
            return np.moveaxis(images, 1, -1) if is_first else images
    raise UserError(
        f"The {name} images have shape {images.shape}, so the channel axis is ambiguous. "
        "Pad them to a square whose side differs from the channel count."
    )


def _as_pixels(name: str, images: np.ndarray) -> np.ndarray:
    if images.dtype.kind not in "buif":
        raise UserError(f"The {name} images are {images.dtype}. Use uint8, or floats in [0, 1].")
    low, high = float(images.min()), float(images.max())
    if not np.isfinite([low, high]).all():
        raise UserError(f"The {name} images hold NaN or infinity. Remove those images.")
    found = f"The {name} images are {images.dtype} from {low:.4g} to {high:.4g}"
    if images.dtype.kind in "ui":
        if low < 0 or high > 255:
            raise UserError(f"{found}. Scale them to 0..255, or to floats in [0, 1].")
        return np.ascontiguousarray(images, np.uint8)
    slack = 0.001  # rounding error from resizing; under half a grey level
    if low < -slack:
        raise UserError(f"{found}, so they look standardised. Pass raw pixels in [0, 1].")
    if high > 1 + slack:
        raise UserError(f"{found}, but floats must lie in [0, 1]. Divide by 255, or save as uint8.")
    if 0 < high < 1.5 / 255:
        raise UserError(f"{found}, so they look divided by 255 twice. Multiply them by 255.")
    scaled = np.multiply(images, 255, dtype=np.float32)
    if 0 < high - low < FAINT / 255 and np.abs(scaled - np.rint(scaled)).max() > 0.1:
        raise UserError(f"{found}, too faint to round to 255ths. Scale them to fill [0, 1].")
    return np.ascontiguousarray(np.rint(scaled, out=scaled), np.uint8)


def as_labels(name: str, labels: np.ndarray) -> np.ndarray:
    if labels.ndim == 0 or labels.shape[1:] not in ((), (1,)):
        raise UserError(
            f"The {name} labels have shape {labels.shape}. "
            "Give one class number per image; if they are one-hot, take their argmax."
        )
    if labels.dtype.kind not in "buif":
        raise UserError(f"The {name} labels are {labels.dtype}. Number the classes from 0.")
    values = labels.astype(np.float64).ravel()
    if np.isnan(values).any():
        raise UserError(f"The {name} labels hold NaN. Remove those images.")
    wrong = values[(values < 0) | (values >= MAX_CLASSES) | (values != np.floor(values))]
    if wrong.size:
        raise UserError(
            f"The {name} label {wrong[0]:g} is out of range: "
            f"labels are whole numbers from 0 to at most {MAX_CLASSES - 1:,}."
        )
    return values.astype(np.int32)


def _count_classes(labels: np.ndarray) -> int:
    count, present = int(labels.max()) + 1, len(np.unique(labels))
    counts_from_one = labels.min() == 1 and present == count - 1
    # A small sample may miss some classes; a marker such as 255 leaves most of them empty.
    if counts_from_one or 2 * present < min(count, len(labels)):
        raise UserError(
            f"The training labels are out of range: {present} classes have numbers from "
            f"{labels.min()} to {count - 1}. Number them from 0, or add a class_names array."
        )
    return count
