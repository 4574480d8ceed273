"""What the front door's calls have in common: data, radii, and a folder if none is named."""

import atexit
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from co_jax import devices
from co_jax.data import Dataset
from co_jax.data.dataset import as_dataset
from co_jax.data.sources import ARRAYS
from co_jax.errors import require
from co_jax.options.user_code import forget_edited_files
from co_jax.radii import parse_epsilon

# A recipe's crops and flips suit photographs, and a flip would ruin digits or text.
NO_AUGMENTATION = ("augmentation.padding=0", "augmentation.flip=false")


def begin(progress: bool) -> None:
    require(
        isinstance(progress, int | np.bool_),
        f"`progress` is True or False, not a {type(progress).__name__}.",
    )
    devices.configure()
    forget_edited_files()  # here alone, so that an edit never reaches a sweep that is under way


def listed(values: Any) -> list[Any]:
    """A list, from any collection, from one value alone, or from None."""
    is_single = isinstance(values, str | int | float) or callable(values)
    return [] if values is None else [values] if is_single else list(values)


def without_torch(values: Any) -> Any:
    """A PyTorch tensor as an array. NumPy has no bfloat16."""
    if not hasattr(values, "detach"):
        return values
    tensor = values.detach().cpu()
    return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()


def given_data(data: Any) -> tuple[str | None, Dataset | None]:
    """The name that a run records, and the data itself unless that name finds it."""
    if data is None or isinstance(data, str | Path):
        return None if data is None else str(data), None
    dataset = as_dataset([*map(without_torch, data)] if isinstance(data, tuple | list) else data)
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
