"""The one check of what images hold, whether they come from arrays, an archive or a folder."""

import math

import numpy as np
from PIL import Image

from co_jax.data.dataset import FAINT, Dataset
from co_jax.data.pictures import ImageFiles, Pictures
from co_jax.errors import UserError
from co_jax.terminal import say

NARROW = 64  # grey levels: a quarter of them
STRAY_SHARE = 0.001  # of an image's pixels, at either end of its levels
FEWEST_TEXTURED = 32  # pixels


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
            finding += f" (stray pixels aside), too faint for the usual radii. {cure}."
            found.append((0 < high <= FAINT, finding))
    if count := _count_repeats(train, test):
        finding = f"{count:,} of the {len(test):,} test images are also training images"
        found.append((2 * count > len(test), f"{finding}. Keep the two sets apart."))
    return found


def _levels(images: ImageFiles | np.ndarray) -> tuple[int, int]:
    """The darkest and the brightest, or any two that are far enough apart."""
    if isinstance(images, ImageFiles):
        return images.contents.darkest, images.contents.brightest
    low, high = 255, 0
    for image in images:
        darkest, brightest = levels_of(image)
        low, high = min(low, darkest), max(high, brightest)
        if high - low > NARROW:
            break
    return low, high


def levels_of(pixels: np.ndarray) -> tuple[int, int]:
    """One image's darkest and brightest, without a sensor's hot and dead pixels.

    On a plain background, as of stars or digits, every pixel counts.
    """
    counts = np.array(Image.fromarray(pixels.reshape(len(pixels), -1)).histogram())
    area = math.prod(pixels.shape[:2])
    channels = pixels.size // area
    is_textured = pixels.size - counts.max() >= channels * max(area / 4, FEWEST_TEXTURED)
    stray = channels * math.ceil(STRAY_SHARE * area) if is_textured else 0
    low, high = counts.cumsum().searchsorted([stray + 1, pixels.size - stray])
    return int(low), int(high)


def _count_repeats(train: ImageFiles | np.ndarray, test: ImageFiles | np.ndarray) -> int:
    if isinstance(train, ImageFiles) or isinstance(test, ImageFiles):
        return test.contents.repeats if isinstance(test, ImageFiles) else 0
    middle = test.shape[1] // 2  # one row of pixels rules nearly all out
    rows = {row.tobytes() for row in test[:, middle]}
    alike = [index for index, row in enumerate(train[:, middle]) if row.tobytes() in rows]
    known = {hash(train[index].tobytes()) for index in alike}
    return sum(hash(image.tobytes()) in known for image in test) if known else 0
