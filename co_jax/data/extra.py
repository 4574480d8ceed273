"""Generated or model-labelled images, in the field's `.npz` files. They stay on the disk."""

import contextlib
import functools
import glob
import hashlib
import json
import math
import os
import shutil
import struct
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from co_jax.data.batches import hold_out
from co_jax.data.dataset import FAINT, Dataset, as_labels, check_size
from co_jax.data.npz import declared_size, read_array, read_header
from co_jax.errors import UserError, require
from co_jax.host import cache_folder
from co_jax.storage.files import write_json
from co_jax.terminal import bar_file

KEYS = ("image", "label")
PIECE_BYTES = 2**24  # that a pass over all images holds at a time
SAMPLED_IMAGES = 256  # of each file, to see that they are not black
# A zip entry's own header ends in the lengths of the two fields that stand before its data.
ENTRY_HEADER = struct.Struct("<26xHH")


@dataclass(frozen=True)
class ExtraData:
    """What a run records of its extra images."""

    files: tuple[str, ...]
    digest: str


def find_extra_data(given: str | Path | Sequence[str | Path]) -> ExtraData:
    """From paths or patterns, as a list or with commas. It reads no images."""
    if isinstance(given, str | Path):
        given = [given] if os.path.isfile(given) else str(given).split(",")  # noqa: PTH113
    require(
        len(given) and all(isinstance(each, str | Path) for each in given),
        "Give `extra_data` as files. Save arrays with numpy.savez(file, image=…, label=…).",
    )
    files: list[Path] = []
    for path in (Path(each).expanduser().absolute() for each in given):
        found = [path] if path.is_file() else sorted(map(Path, glob.glob(str(path))))  # noqa: PTH207
        require(found, f"There is no file {path}. Check `extra_data`.")
        for folder in filter(Path.is_dir, found):
            raise UserError(f"{folder} is a folder. Give `extra_data` its files, as FOLDER/*.npz.")
        files += found
    names = tuple(dict.fromkeys(map(str, files)))
    return ExtraData(names, _digest(names))


def _digest(files: Sequence[str]) -> str:
    """Of the checksums that each archive lists, so that it is instant at any size."""
    listed = []
    for file in files:
        with _opened(file) as archive:
            entries = (archive.getinfo(f"{key}.npy") for key in KEYS)
            listed += [(entry.CRC, entry.file_size) for entry in entries]
    return hashlib.sha256(repr(listed).encode()).hexdigest()[:16]


@contextlib.contextmanager
def _opened(file: str) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(file) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
            require({*KEYS} <= {*names}, f"It has the arrays {names}, and needs image and label.")
            yield archive
    except UserError as error:
        raise UserError(f"Cannot use {file} as extra data. {error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UserError(f"{file} is damaged, or is no .npz ({error}). Fetch it again.") from None


class _Part:
    """One file. Its images are read rather than mapped, so they never add to the memory."""

    def __init__(self, file: str, dataset: Dataset) -> None:
        self.file, self.image_shape = file, dataset.test_images.shape[1:]
        self.image_bytes = math.prod(self.image_shape)
        with _opened(file) as archive, archive.open("image.npy") as member:
            shape, is_transposed, dtype = read_header(member, "image")
            self.labels, self.header_bytes = _labels(archive, dataset), member.tell()
            wanted = (len(self.labels), *self.image_shape)
            require(
                wanted in (shape, (*shape, 1)) and dtype == np.uint8,
                f"Its images are {dtype} of shape {shape}. With its labels, and the data's images, "
                f"they must be uint8 of shape {wanted}: channels last, from 0 to 255.",
            )
            require(
                not is_transposed,
                "Its images are in Fortran order. Save numpy.ascontiguousarray(image).",
            )
            entry = archive.getinfo("image.npy")
            if entry.file_size != self.header_bytes + math.prod(wanted):
                raise zipfile.BadZipFile("image has another length than it declares")
            if entry.compress_type == zipfile.ZIP_STORED:
                self.descriptor = os.open(file, os.O_RDONLY)
                header = os.pread(self.descriptor, ENTRY_HEADER.size, entry.header_offset)
                before = ENTRY_HEADER.size + sum(ENTRY_HEADER.unpack(header)) + self.header_bytes
                self.offset = entry.header_offset + before
            else:
                with tempfile.TemporaryFile() as unpacked:
                    shutil.copyfileobj(member, unpacked)
                    self.descriptor, self.offset = os.dup(unpacked.fileno()), 0
        weakref.finalize(self, os.close, self.descriptor)
        self._check_brightness()

    def _check_brightness(self) -> None:
        """Floats in [0, 1] that were cast to uint8 would train as black images."""
        count = len(self.labels)
        sample = b"".join(map(self.read, range(0, count, -(-count // SAMPLED_IMAGES))))
        brightest = np.frombuffer(sample, np.uint8).max()
        require(
            brightest > FAINT,
            f"The images in {self.file} are black: a sample's brightest level is {brightest} of "
            "255. If they were floats in [0, 1], multiply by 255 before the cast to uint8.",
        )

    def read(self, index: int) -> bytes:
        return os.pread(self.descriptor, self.image_bytes, self.offset + index * self.image_bytes)

    def copies_of(self, kinds: dict[int, str]) -> dict[str, list[int]]:
        """By kind, the images whose hash is among `kinds`. This pass also tests the checksum."""
        found: dict[str, list[int]] = {"test": [], "validation": []}
        size, count = self.image_bytes, max(PIECE_BYTES // self.image_bytes, 1)
        with _opened(self.file) as archive, archive.open("image.npy") as member:
            member.read(self.header_bytes)
            firsts = range(0, len(self.labels), count)
            for first in tqdm(firsts, "Checking extra images", leave=False, file=bar_file()):
                piece = member.read(count * size)
                for index, start in enumerate(range(0, len(piece), size), first):
                    if kind := kinds.get(hash(piece[start : start + size])):
                        found[kind].append(index)
        return found


def _labels(archive: zipfile.ZipFile, dataset: Dataset) -> np.ndarray:
    has_names = "class_names.npy" in archive.namelist()
    for key in ("label", *["class_names"] * has_names):
        check_size(declared_size(archive, key, Path(str(archive.filename)).stat().st_size))
    labels, classes = as_labels("extra", read_array(archive, "label")), dataset.num_classes
    require(len(labels), "It has no images. Leave it out.")
    require(
        labels.max() < classes,
        f"It has the label {labels.max()}, and the data's classes are 0 to {classes - 1}. Label "
        "its images with those.",
    )
    if has_names:
        require(
            tuple(read_array(archive, "class_names").astype(str).flat) == dataset.class_names,
            "Its class_names are not the data's. Label its images with those, in their order.",
        )
    return labels.astype(np.min_scalar_type(classes - 1))


class ExtraImages:
    """The checked images of all parts, less any copies of those that the run holds out."""

    def __init__(self, extra: ExtraData, dataset: Dataset, validation: int) -> None:
        self.parts = [_Part(file, dataset) for file in extra.files]
        self.firsts = np.cumsum([0, *(len(part.labels) for part in self.parts)])
        self._check_classes(dataset.num_classes)
        held_out = []
        copies = self._copies(dataset, validation)
        for part, first, found in zip(self.parts, self.firsts, copies, strict=False):
            require(
                not found["test"],
                f"{len(found['test']):,} of the images in {part.file} are test images, such as "
                f"number {min(found['test'], default=0)}. Take them out of `extra_data`.",
            )
            held_out += [first + index for index in found["validation"]]
        self.left_out = np.array(held_out, np.int64)
        self.count = int(self.firsts[-1]) - len(held_out)
        require(self.count, "All the extra images are validation images. Leave `extra_data` out.")

    def _check_classes(self, classes: int) -> None:
        """Labels of a data set with fewer classes would all be in range."""
        present = len(np.unique(np.concatenate([np.unique(part.labels) for part in self.parts])))
        with _opened(self.parts[0].file) as archive:
            require(
                2 * present >= min(classes, self.firsts[-1])
                or "class_names.npy" in archive.namelist(),
                f"Its images have only {present} of the data's {classes} classes. If that is "
                "meant, add the data's class_names to it.",
            )

    def _copies(self, dataset: Dataset, validation: int) -> list[dict[str, list[int]]]:
        """For each part. The pass is repeated only when a file has changed."""
        stats = [Path(part.file).stat() for part in self.parts]
        stamp = dataset.digest, validation, [(s.st_ino, s.st_size, s.st_ctime_ns) for s in stats]
        name = hashlib.sha256(repr(stamp).encode()).hexdigest()
        record = cache_folder() / "surveys" / f"extra-{name}.json"
        with contextlib.suppress(OSError, ValueError):
            return json.loads(record.read_bytes())
        splits = {"validation": hold_out(dataset, validation)[1].pictures}
        kinds = {
            hash(image.tobytes()): kind
            for kind, images in (splits | {"test": dataset.test_images}).items()
            for first in range(0, len(images), 1024)
            for image in images[first : first + 1024]
        }
        found = [part.copies_of(kinds) for part in self.parts]
        with contextlib.suppress(OSError):  # it only saves time
            record.parent.mkdir(parents=True, exist_ok=True)
            write_json(record, found)
        return found

    def draw(self, seed: int, step: int, count: int) -> np.ndarray:
        """So many positions, with replacement. A bit generator's own stream never changes."""
        bits = np.random.PCG64([seed, step, zlib.crc32(b"extra images")])
        ranks = (bits.random_raw(count) % self.count).astype(np.int64)
        return ranks + (self.left_out - np.arange(len(self.left_out))).searchsorted(ranks, "right")

    def read(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their pixels and labels."""
        numbers = self.firsts.searchsorted(positions, "right") - 1
        indices = (positions - self.firsts[numbers]).tolist()
        places = [*zip((self.parts[number] for number in numbers), indices, strict=True)]
        pixels = np.frombuffer(b"".join([part.read(index) for part, index in places]), np.uint8)
        require(
            len(pixels) == len(places) * self.parts[0].image_bytes,
            "A file of `extra_data` was cut short. Restore it, and run the command again.",
        )
        labels = np.array([part.labels[index] for part, index in places], np.int32)
        return pixels.reshape(len(places), *self.parts[0].image_shape), labels


def open_extra_images(extra: ExtraData, dataset: Dataset, validation: int) -> ExtraImages:
    require(
        all(Path(file).is_file() for file in extra.files) and _digest(extra.files) == extra.digest,
        f"The run's extra images are no longer in {', '.join(extra.files[:3])}. Restore them, or "
        "repeat its training command with `extra_data` where they now are.",
    )
    changed = tuple(Path(file).stat().st_ctime_ns for file in extra.files)
    return _opened_once(extra, dataset, validation, changed)


@functools.lru_cache(maxsize=2)  # a sweep's runs share them
def _opened_once(extra: ExtraData, dataset: Dataset, validation: int, _: object) -> ExtraImages:
    return ExtraImages(extra, dataset, validation)
