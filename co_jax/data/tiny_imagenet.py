"""Tiny-ImageNet as it is published: JPEGs by class for training, and a list of labels for `val`."""

import collections
import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from co_jax.data.dataset import Dataset, check_size, from_arrays
from co_jax.data.pictures import DECODING_ERRORS, as_seen, in_threads, open_picture
from co_jax.errors import UserError, require

CLASS_LIST, LABEL_LIST = "wnids.txt", "val_annotations.txt"
PUBLISHED_CLASSES = 200
# A `val` that was sorted into folders will do too.
IMAGE = re.compile(r"(?:^|/)(train/[^/]+/images|val)(?:/[^/]+)*?/([^/.][^/]*\.(?i:jpe?g))$")


def image_key(path: str) -> str | None:
    """`train/WNID/images/NAME` or `val/NAME`, if it is one of the images."""
    found = IMAGE.search(path)
    return found and "/".join(found.groups())


def decode_tiny_imagenet(files: Mapping[str, bytes]) -> Dataset:
    """The labelled `val` is the test set. Labels count through the sorted WordNet ids."""
    classes = sorted(files[CLASS_LIST].decode("utf-8-sig", "replace").split())
    numbers = {name: label for label, name in enumerate(classes)}
    lines = map(str.split, files[LABEL_LIST].decode("utf-8-sig", "replace").splitlines())
    test = {f"val/{words[0]}": "".join(words[1:2]) for words in lines if words}
    train = {name: name.split("/")[1] for name in sorted(files) if name.startswith("train/")}
    for name, wnid in (train | test).items():
        require(name in files, f"It lacks {name}. Download it again.")
        require(wnid in numbers, f"The class of {name} is not in {CLASS_LIST}. Download it again.")
    counts = collections.Counter(dict.fromkeys(classes, 0)) | collections.Counter(train.values())
    is_even = len(classes) != PUBLISHED_CLASSES or len(set(counts.values())) == 1
    require(
        len(counts) == len(classes) and is_even and test,
        "Some of its images are missing. Download or unpack it again.",
    )
    training, testing = (
        (_decoded(files, list(split)), np.array([numbers[wnid] for wnid in split.values()]))
        for split in (train, test)
    )
    return from_arrays(training, testing, classes)


def _decoded(files: Mapping[str, bytes], names: Sequence[str]) -> np.ndarray:
    def decode(name: str) -> np.ndarray:
        try:
            return np.atleast_3d(np.asarray(as_seen(open_picture(files[name]))))
        except DECODING_ERRORS:
            raise UserError(f"{name} cannot be decoded. Download it again.") from None

    shape = len(names), *decode(names[0]).shape[:2], 3
    check_size(math.prod(shape))
    pixels = np.empty(shape, np.uint8)

    def fill(rows: range) -> None:
        for row in rows:
            image = decode(names[row])
            require(
                image.shape[:2] == pixels.shape[1:3],
                f"{names[row]} differs in size from {names[0]}.",
            )
            pixels[row] = image

    list(in_threads(fill, len(names)))
    return pixels
