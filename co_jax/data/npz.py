"""A user's own arrays in an `.npz` file."""

import math
import tokenize
import zipfile
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from co_jax.data.dataset import Dataset, check_size, from_arrays
from co_jax.errors import UserError

KEYS = ("train_images", "train_labels", "test_images", "test_labels")
KERAS_KEYS = ("x_train", "y_train", "x_test", "y_test")


def read_npz(path: Path) -> Dataset:
    with zipfile.ZipFile(path) as archive:
        present = [name.removesuffix(".npy") for name in archive.namelist() if name[-4:] == ".npy"]
        keys = next((keys for keys in (KEYS, KERAS_KEYS) if set(keys) <= set(present)), None)
        if keys is None:
            raise UserError(
                f"It has the arrays {present}, and needs {', '.join(KEYS)}; "
                f"or {', '.join(KERAS_KEYS)}."
            )
        wanted = [key for key in (*keys, "class_names") if key in present]
        check_size(sum(_declared_size(archive, key) for key in wanted))
        arrays = [_read_array(archive, key) for key in wanted]
    names = arrays[4].astype(str).ravel().tolist() if "class_names" in wanted else None
    return from_arrays((arrays[0], arrays[1]), (arrays[2], arrays[3]), names)


def _declared_size(archive: zipfile.ZipFile, key: str) -> int:
    with archive.open(f"{key}.npy") as file:
        try:
            is_first_version = npy.read_magic(file) == (1, 0)
            read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, _, dtype = read(file)
        except (ValueError, SyntaxError, tokenize.TokenError):
            raise zipfile.BadZipFile(f"{key} is not an array") from None
    if dtype.hasobject:
        raise UserError(f"{key} holds pickled objects, which are never read. Save a plain array.")
    return abs(math.prod(shape)) * max(dtype.itemsize, 1)


def _read_array(archive: zipfile.ZipFile, key: str) -> np.ndarray:
    with archive.open(f"{key}.npy") as file:
        try:
            return npy.read_array(file, allow_pickle=False)
        except ValueError:
            raise zipfile.BadZipFile(f"{key} ends early") from None
