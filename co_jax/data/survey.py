"""Decodes every file of a folder once, before any training, and remembers what it found."""

import collections
import contextlib
import hashlib
import json
import math
import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL
from PIL import Image
from tqdm import tqdm

from co_jax.data.checks import NARROW, levels_of
from co_jax.data.pictures import (
    DECODING_ERRORS,
    LONGEST_SIDE,
    MOST_PIXELS,
    TURNS,
    Contents,
    as_seen,
    in_threads,
    open_picture,
    turn_of,
)
from co_jax.errors import require
from co_jax.host import cache_folder
from co_jax.storage.files import write_json
from co_jax.terminal import bar_file, say

USUAL_SIZE = 224  # the most, unless the user asks for more
SIDEWAYS = [TURNS[orientation] for orientation in range(5, 9)]
MOST_NAMED = 5
MANY = 100_000
REREAD = 64  # files of each split, on every use
SMALLEST_DRAFT = 32, 32  # enough to tell images apart
VERSION = 2  # of what a survey finds, so that an older record is not used


class Survey(NamedTuple):
    image_shape: tuple[int, ...]
    splits: tuple[Contents, ...]


class _Look(NamedTuple):
    digest: bytes = b""
    pixels_hash: int = 0
    levels: tuple[int, int] = (0, 0)
    shape: tuple[int, int, int] = (0, 0, 0)
    fault: str | None = None


def survey(folder: Path, *splits: np.ndarray) -> Survey:
    """Repeated only when a file has changed."""
    record = cache_folder() / "surveys" / f"{_stamp(folder, splits)}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        shape, saved = json.loads(record.read_bytes())
        return Survey(tuple(shape), tuple(Contents(*each) for each in saved))
    found = _decode_all(folder, splits)
    with contextlib.suppress(OSError):  # it only saves time
        record.parent.mkdir(parents=True, exist_ok=True)
        write_json(record, found)
    return found


def _stamp(folder: Path, splits: tuple[np.ndarray, ...]) -> str:
    """An archive sets a file's time of modification, but only the system its time of change.

    A disk image may fix both, so some contents count too.
    """
    root = bytes(folder.resolve())
    stamp = hashlib.sha256(root + f" {VERSION} {PIL.__version__}".encode())
    for names in splits:
        for row, name in enumerate(names):
            path = b"/".join([root, name])
            with contextlib.suppress(OSError):  # decoding names it
                status = os.stat(path)  # noqa: PTH116 (faster)
                stamp.update(
                    b"%d %d %d " % (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
                )
                if row % math.ceil(len(names) / REREAD) == 0:
                    stamp.update(Path(os.fsdecode(path)).read_bytes())
            stamp.update(name)
    return stamp.hexdigest()


def _look(folder: Path, name: bytes, may_reduce: bool) -> _Look:
    path = folder / name.decode(errors="surrogateescape")
    try:
        content = path.read_bytes()
        image = open_picture(content)
        width, height = image.size
        # A JPEG is still read to its end, but at a fraction of the size and of the time.
        is_reduced, seen = may_reduce and image.draft(None, SMALLEST_DRAFT), as_seen(image)
        if not is_reduced:
            width, height = seen.size
        elif turn_of(image) in SIDEWAYS:
            width, height = height, width
        low, high = levels_of(np.asarray(seen))
        if is_reduced and high - low <= NARROW:  # fine detail was averaged away
            return _look(folder, name, may_reduce=False)
    except PIL.UnidentifiedImageError:
        return _Look(fault=f"{path} (no image of a kind that Pillow reads)")
    except Image.DecompressionBombError:
        limits = f"{MOST_PIXELS:,} pixels, or of {LONGEST_SIDE:,} a side"
        return _Look(fault=f"{path} (past the limit of {limits})")
    except DECODING_ERRORS as error:
        return _Look(fault=f"{path} ({error})")
    shape = height, width, len(seen.getbands())
    pixels_hash = hash((height, width, seen.convert("RGB").tobytes()))
    return _Look(hashlib.sha256(content).digest(), pixels_hash, (low, high), shape)


def _decode_all(folder: Path, splits: tuple[np.ndarray, ...]) -> Survey:
    count, contents, faults, earlier = sum(map(len, splits)), [], [], set[int]()
    shapes: list[collections.Counter[tuple[int, int, int]]] = []
    # A reduced JPEG would not be known for its copy in another format.
    are_jpegs = all(name.lower().endswith((b".jpg", b".jpeg")) for each in splits for name in each)
    if count >= MANY:
        say(f"Checking the {count:,} images in {folder}, this once.")
    with tqdm(total=count, desc="images", leave=False, delay=2, file=bar_file()) as bar:
        for names in splits:

            def look_at(rows: range, names: np.ndarray = names) -> list[_Look]:
                return [_look(folder, names[row], are_jpegs) for row in rows]

            digest, hashes, levels = hashlib.sha256(), [], set[int]()
            shapes.append(collections.Counter())
            for looks in in_threads(look_at, len(names)):
                digest.update(b"".join(look.digest for look in looks))
                shapes[-1].update(look.shape for look in looks)
                levels.update(*(look.levels for look in looks))
                hashes += [look.pixels_hash for look in looks]
                faults += [look.fault for look in looks if look.fault]
                bar.update(len(looks))
            span = min(levels, default=0), max(levels, default=0)
            contents.append(Contents(digest.hexdigest(), *span, sum(h in earlier for h in hashes)))
            earlier.update(hashes)
    require(
        not faults, f"These files cannot be decoded: {some_of(faults)}. Replace or remove them."
    )
    channels = max(shape[2] for counts in shapes for shape in counts)
    return Survey((*_usual_size(next(filter(None, shapes))), channels), tuple(contents))


def some_of(names: Sequence[str]) -> str:
    more = f"; and {len(names) - MOST_NAMED:,} more" * (len(names) > MOST_NAMED)
    return "; ".join(names[:MOST_NAMED]) + more


def _usual_size(shapes: collections.Counter[tuple[int, int, int]]) -> tuple[int, int]:
    """The size that all share, or else a square of the median shorter side."""
    sizes = {shape[:2] for shape in shapes}
    if len(sizes) == 1 and max(size := sizes.pop()) <= USUAL_SIZE:
        return size
    side = min(statistics.median_low(min(shape[:2]) for shape in shapes.elements()), USUAL_SIZE)
    return side, side
