"""A user's own arrays in an `.npz` file."""

import math
import tokenize
import zipfile
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from co_jax.data.dataset import MAX_BYTES, Dataset, check_size, from_arrays
from co_jax.errors import UserError

KEYS = ("train_images", "train_labels", "test_images", "test_labels")
KERAS_KEYS = ("x_train", "y_train", "x_test", "y_test")
# The most bytes that one byte in the file can unpack to, by the methods that NumPy uses.
EXPANSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}


def read_npz(path: Path) -> Dataset:
    with zipfile.ZipFile(path) as archive:
        present = [name.removesuffix(".npy") for name in archive.namelist() if name[-4:] == ".npy"]
        keys = _split_keys(present)
        wanted = [key for key in (*keys, "class_names") if key in present]
        check_size(sum(declared_size(archive, key, path.stat().st_size) for key in wanted))
        arrays = [read_array(archive, key) for key in wanted]
    names = arrays.pop().astype(str).ravel().tolist() if "class_names" in wanted else None
    train = (arrays[0], arrays[1]) if len(keys) == 4 else None
    return from_arrays(train, (arrays[-2], arrays[-1]), names)


def _split_keys(present: list[str]) -> tuple[str, ...]:
    """Of both splits, or of the test split if the file has nothing of the other."""
    has_training = bool({*KEYS[:2], *KERAS_KEYS[:2]} & set(present))
    for keys in (KEYS, KERAS_KEYS) if has_training else (KEYS[2:], KERAS_KEYS[2:]):
        if set(keys) <= set(present):
            return keys
    raise UserError(
        f"It has the arrays {present}, and needs {', '.join(KEYS)}; or {', '.join(KERAS_KEYS)}. "
        "To evaluate weights, the last two are enough."
    )


def read_header(file: IO[bytes], key: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    """An array's shape, whether it is in Fortran order, and its type."""
    try:
        is_first_version = npy.read_magic(file) == (1, 0)
        return (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(file)
    except (ValueError, SyntaxError, tokenize.TokenError):
        raise zipfile.BadZipFile(f"{key} is not an array") from None


def declared_size(archive: zipfile.ZipFile, key: str, archive_size: int) -> int:
    """NumPy allocates what a header claims, so the claim is held to what the file can contain."""
    entry = archive.getinfo(f"{key}.npy")
    packed = min(entry.compress_size, archive_size)
    held = min(entry.file_size, packed * EXPANSION.get(entry.compress_type, MAX_BYTES))
    with archive.open(f"{key}.npy") as file:
        shape, _, dtype = read_header(file, key)
    if dtype.hasobject:
        raise UserError(f"{key} holds pickled objects, which are never read. Save a plain array.")
    size = abs(math.prod(shape)) * max(dtype.itemsize, 1)
    if size > held:
        excess = ", past the limit," if size > MAX_BYTES else ""
        raise zipfile.BadZipFile(f"{key} declares {size:,} bytes{excess} but holds under {held:,}")
    return size


def read_array(archive: zipfile.ZipFile, key: str) -> np.ndarray:
    with archive.open(f"{key}.npy") as file:
        try:
            return npy.read_array(file, allow_pickle=False)
        except ValueError:
            raise zipfile.BadZipFile(f"{key} ends early") from None
