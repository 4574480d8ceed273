"""What the front door's calls have in common: data, radii, and a folder if none is named."""

import atexit
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from co_jax._core.radii import parse_epsilon
from co_jax.data import Dataset
from co_jax.data.dataset import from_arrays
from co_jax.data.sources import ARRAYS
from co_jax.errors import UserError, require

# A recipe's crops and flips suit photographs, and a flip would ruin digits or text.
NO_AUGMENTATION = ("augmentation.padding=0", "augmentation.flip=false")


def given_data(data: Any) -> tuple[str | None, Dataset | None]:
    """The name that a run records, and the data itself unless that name finds it."""
    if data is None or isinstance(data, str | Path):
        return None if data is None else str(data), None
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
        dataset = from_arrays((train_images, train_labels), (test_images, test_labels), names)
    except UserError as error:
        raise UserError(f"Cannot use the data. {error}") from None
    return f"{ARRAYS}{dataset.digest[:12]}", dataset


def given_radius(epsilon: float | str | None) -> float | None:
    if isinstance(epsilon, str):
        return parse_epsilon(epsilon)
    return None if epsilon is None else float(epsilon)


def scratch_folder() -> Path:
    """It lasts as long as this process."""
    folder = tempfile.mkdtemp(prefix="co_jax_")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
