"""A folder of images: `train/CLASS/…`, with `test` or `val` laid out alike."""

import collections
import mimetypes
import os
import unicodedata
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from co_jax.data.dataset import Dataset
from co_jax.data.pictures import DECODING_ERRORS, FORMATS, ImageFiles, Pictures, readable_formats
from co_jax.data.survey import some_of, survey
from co_jax.errors import UserError, require
from co_jax.terminal import say

TEST_SPLITS = ("test", "val", "valid", "validation")  # the first with the most classes is used
CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "icon\r", "lost+found"}
Listing = tuple[np.ndarray, np.ndarray]  # file names as bytes, and labels


def is_image_folder(folder: Path) -> bool:
    splits = _splits(folder)
    return any(_subfolders(splits[name]) for name in ("train", *TEST_SPLITS) if name in splits)


def read_image_folder(folder: Path) -> Dataset:
    splits = _splits(folder)
    candidates = [splits[name] for name in TEST_SPLITS if name in splits]
    require(candidates, "It has train/ but no val/ or test/. Put held-out images there, by class.")
    classes = list(
        _subfolders(splits.get("train") or max(candidates, key=lambda c: len(_subfolders(c))))
    )
    require(  # test images alone may be of any of a model's classes
        len(classes) > 1 or "train" not in splits,
        "It has under two classes. Give each a folder, as train/CLASS/.",
    )
    held_out = max(candidates, key=lambda each: len(_subfolders(each).keys() & classes))
    require(
        _subfolders(held_out).keys() & classes,
        f"{held_out.name}/ has no folder named as a class. Sort its images into such folders.",
    )
    if "train" not in splits and all(map(str.isdecimal, classes)):
        classes.sort(key=int)  # training keeps torchvision's order, in which 10 comes before 2
    empty = [str(each) for each in splits.values() if not _entries(each)]
    train = _listing(folder, splits.get("train"), classes, empty)
    test = _interleaved(_listing(folder, held_out, classes, empty))
    for name in np.delete(classes, train[1]) if "train" in splits else ():
        require(False, f"The class {str(name)!r} has no training images. Add some, or remove it.")
    require(len(test[1]), f"{held_out.name}/ has no images. Put some in its classes' folders.")
    if empty:
        say(f"These folders are empty, as is a disk that is not mounted: {some_of(empty)}.")

    found = survey(folder, train[0], test[0])
    images = [
        Pictures(ImageFiles(folder, names, contents), np.arange(len(names)), found.image_shape)
        for (names, _), contents in zip((train, test), found.splits, strict=True)
    ]
    return Dataset(images[0], train[1], images[1], test[1], len(classes), tuple(classes))


def is_folder(dataset: Dataset) -> bool:
    images = dataset.test_images
    return isinstance(images, Pictures) and isinstance(images.originals, ImageFiles)


def _plain(name: str) -> str:
    """macOS writes an accent as a character of its own."""
    return unicodedata.normalize("NFC", name)


def _entries(folder: str | Path, only: Container[str] | None = None) -> list[os.DirEntry[str]]:
    """Refuses what cannot be reached, as it may hold images. `only` has names in lower case."""
    try:
        with os.scandir(folder) as found:
            kept = [e for e in found if e.name[0] != "." and e.name.lower() not in CLUTTER]
        kept = [each for each in kept if only is None or each.name.lower() in only]
        for link in filter(os.DirEntry.is_symlink, kept):
            link.stat()
    except FileNotFoundError as error:
        raise UserError(
            f"The link {error.filename} leads nowhere. Mend it, or remove it."
        ) from None
    except OSError as error:
        raise UserError(
            f"{error.filename} cannot be reached ({error.strerror}). Mend it, or remove it."
        ) from None
    return sorted(kept, key=lambda entry: _plain(entry.name))


def _subfolders(folder: Path) -> dict[str, Path]:
    found = [(_plain(entry.name), Path(entry)) for entry in _entries(folder) if entry.is_dir()]
    require(len(dict(found)) == len(found), f"Two folders in {folder} have one name. Merge them.")
    return dict(found)


def _splits(folder: Path) -> dict[str, Path]:
    entries = _entries(folder, only=("train", *TEST_SPLITS))
    return {entry.name.lower(): Path(entry) for entry in entries if entry.is_dir()}


def _image_suffixes() -> set[str]:
    """Also of kinds that cannot be read, so that those are named rather than left out."""
    mimetypes.init()
    known = {suffix for suffix, kind in mimetypes.types_map.items() if kind.startswith("image/")}
    return known | {s for s, name in Image.registered_extensions().items() if name in FORMATS}


def _images_in(folder: str | Path, suffixes: set[str], empty: list[str]) -> Iterator[str]:
    """Adds to `empty` the folders that are."""
    if not (entries := _entries(folder)):
        empty.append(str(folder))
    for entry in entries:
        if entry.is_dir():
            yield from _images_in(entry.path, suffixes, empty)
        elif f".{entry.name.rpartition('.')[2].lower()}" in suffixes or _opens(entry):
            yield entry.path


def _opens(entry: os.DirEntry[str]) -> bool:
    """Whether a file may be an image although its name does not say so."""
    if not entry.is_file():
        return False
    try:
        Image.open(entry.path, formats=readable_formats()).close()
    except DECODING_ERRORS as error:  # the survey names one that is too large, or out of reach
        return isinstance(error, Image.DecompressionBombError) or bool(getattr(error, "errno", 0))
    return True


def _listing(root: Path, split: Path | None, classes: Sequence[str], empty: list[str]) -> Listing:
    suffixes, numbers = _image_suffixes(), {name: label for label, name in enumerate(classes)}
    names, labels = [np.array([], "S1")], [np.array([], np.int32)]
    for name, folder in _subfolders(split).items() if split else ():
        found = _images_in(folder, suffixes, empty)
        paths = (path.removeprefix(f"{root}{os.sep}") for path in found)
        names.append(np.array([path.encode(errors="surrogateescape") for path in paths], "S"))
        require(
            name in numbers or not len(names[-1]),
            f"{folder} is not one of the training classes. Rename it, or remove it.",
        )
        labels.append(np.full(len(names[-1]), numbers.get(name, 0), np.int32))
    loose = (each for each in _entries(split) if each.is_file()) if split else ()
    for entry in (each for each in loose if Path(each).suffix.lower() in suffixes):
        require(False, f"{entry.path} is in no class's folder. Move it into one.")
    return np.concatenate(names), np.concatenate(labels)


def _interleaved(listing: Listing) -> Listing:
    """Each class spread evenly through the split, so that "the first N" are a fair sample."""
    names, labels = listing
    counts = collections.Counter(labels.tolist()).values()
    order = np.argsort([(rank + 0.5) / n for n in counts for rank in range(n)], kind="stable")
    return names[order], labels[order]
