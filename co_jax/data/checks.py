"""The one check of what images hold, whether they come from arrays, an archive or a folder."""

import numpy as np

from co_jax.data.dataset import FAINT, Dataset
from co_jax.data.pictures import ImageFiles, Pictures
from co_jax.errors import UserError
from co_jax.terminal import say

NARROW = 64  # grey levels: a quarter of them


def check_dataset(dataset: Dataset, source: str, is_new: bool = True) -> None:
    """Refuses what would make every figure wrong, and says what would bend some.

    Nothing is refused of data that a run was already trained on.
    """
    for is_grave, finding in _findings(dataset):
        if is_grave and is_new:
            raise UserError(f"Cannot use {source!r}. {finding}")
        say(f"In {source!r}: {finding}")


def _findings(dataset: Dataset) -> list[tuple[bool, str]]:
    train, test = (Pictures.of(x).originals for x in (dataset.train_images, dataset.test_images))
    found = []
    for name, images in (("training", train), ("test", test)):
        low, high = _levels(images) if len(images) else (0, 255)
        if high - low <= NARROW:
            cure = "If 1 is white, multiply by 255" if high == 1 else "Scale them to fill it"
            finding = f"The {name} images run from {low} to {high} on a scale of 0 to 255"
            found.append((0 < high <= FAINT, f"{finding}, too faint for the usual radii. {cure}."))
    if count := _count_repeats(train, test):
        finding = f"{count:,} of the {len(test):,} test images are also training images"
        found.append((2 * count > len(test), f"{finding}. Keep the two sets apart."))
    return found


def _levels(images: ImageFiles | np.ndarray) -> tuple[int, int]:
    """The darkest and the brightest."""
    if isinstance(images, ImageFiles):
        return images.contents.darkest, images.contents.brightest
    return int(images.min()), int(images.max())


def _count_repeats(train: ImageFiles | np.ndarray, test: ImageFiles | np.ndarray) -> int:
    if isinstance(train, ImageFiles) or isinstance(test, ImageFiles):
        return test.contents.repeats if isinstance(test, ImageFiles) else 0
    middle = test.shape[1] // 2  # one row of pixels rules nearly all out
    rows = {row.tobytes() for row in test[:, middle]}
    alike = [index for index, row in enumerate(train[:, middle]) if row.tobytes() in rows]
    known = {hash(train[index].tobytes()) for index in alike}
    return sum(hash(image.tobytes()) in known for image in test) if known else 0
