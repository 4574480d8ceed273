"""Decodes every file of a folder once, before any training, and remembers what it found."""

import collections
import contextlib
import hashlib
import json
import os
import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL
from tqdm import tqdm

from co_jax._core.cores import cache_folder
from co_jax._core.files import write_json
from co_jax._core.terminal import bar_file, say
from co_jax.data.pictures import DECODING_ERRORS, TURNS, as_seen, in_threads, open_picture, turn_of
from co_jax.errors import require

USUAL_SIZE = 224  # the most, unless the user asks for more
SIDEWAYS = [TURNS[orientation] for orientation in range(5, 9)]
MOST_NAMED = 5
MANY = 100_000


class Survey(NamedTuple):
    image_shape: tuple[int, ...]
    digests: tuple[str, ...]  # of each split's files, in order


class _Look(NamedTuple):
    digest: bytes = b""
    shape: tuple[int, int, int] = (0, 0, 0)
    fault: str | None = None


def survey(folder: Path, *splits: np.ndarray) -> Survey:
    """Repeated only when a file's name, size or time has changed."""
    record = cache_folder() / "surveys" / f"{_stamp(folder, splits)}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Survey(*map(tuple, json.loads(record.read_bytes())))
    found = _decode_all(folder, splits)
    with contextlib.suppress(OSError):  # it only saves time
        record.parent.mkdir(parents=True, exist_ok=True)
        write_json(record, found)
    return found


def _stamp(folder: Path, splits: tuple[np.ndarray, ...]) -> str:
    root = bytes(folder.resolve())
    stamp = hashlib.sha256(root + PIL.__version__.encode())
    for name in (name for names in splits for name in names):
        with contextlib.suppress(OSError):  # decoding names it
            status = os.stat(b"/".join([root, name]))  # noqa: PTH116 (faster)
            stamp.update(b"%d %d " % (status.st_size, status.st_mtime_ns))
        stamp.update(name)
    return stamp.hexdigest()


def _look(folder: Path, name: bytes) -> _Look:
    path = folder / name.decode(errors="surrogateescape")
    try:
        content = path.read_bytes()
        image = open_picture(content)
        width, height = image.size
        # A JPEG is still read to its end, but at an eighth of the size and a fraction of the time.
        is_reduced, seen = image.draft(None, (1, 1)), as_seen(image)
        if not is_reduced:
            width, height = seen.size
        elif turn_of(image) in SIDEWAYS:
            width, height = height, width
    except PIL.UnidentifiedImageError:
        return _Look(fault=f"{path} (no image of a kind that Pillow reads)")
    except DECODING_ERRORS as error:
        return _Look(fault=f"{path} ({error})")
    return _Look(hashlib.sha256(content).digest(), (height, width, len(seen.getbands())))


def _decode_all(folder: Path, splits: tuple[np.ndarray, ...]) -> Survey:
    count, digests, faults = sum(map(len, splits)), [], []
    shapes: list[collections.Counter[tuple[int, int, int]]] = []
    if count >= MANY:
        say(f"Checking the {count:,} images in {folder}, this once.")
    with tqdm(total=count, desc="images", leave=False, delay=2, file=bar_file()) as bar:
        for names in splits:

            def look_at(rows: range, names: np.ndarray = names) -> list[_Look]:
                return [_look(folder, names[row]) for row in rows]

            digest = hashlib.sha256()
            shapes.append(collections.Counter())
            for looks in in_threads(look_at, len(names)):
                digest.update(b"".join(look.digest for look in looks))
                shapes[-1].update(look.shape for look in looks)
                faults += [look.fault for look in looks if look.fault]
                bar.update(len(looks))
            digests.append(digest.hexdigest())
    more = f"; and {len(faults) - MOST_NAMED:,} more" * (len(faults) > MOST_NAMED)
    require(
        not faults,
        f"These files cannot be decoded: {'; '.join(faults[:MOST_NAMED])}{more}. "
        "Replace or remove them.",
    )
    channels = max(shape[2] for counts in shapes for shape in counts)
    return Survey((*_usual_size(next(filter(None, shapes))), channels), tuple(digests))


def _usual_size(shapes: collections.Counter[tuple[int, int, int]]) -> tuple[int, int]:
    """The size that all share, or else a square of the median shorter side."""
    sizes = {shape[:2] for shape in shapes}
    if len(sizes) == 1 and max(size := sizes.pop()) <= USUAL_SIZE:
        return size
    side = min(statistics.median_low(min(shape[:2]) for shape in shapes.elements()), USUAL_SIZE)
    return side, side
