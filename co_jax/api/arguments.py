"""What the front door's calls have in common: data, radii, and a folder if none is named."""

import atexit
import dataclasses
import functools
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from co_jax import compilation_cache
from co_jax.data import Dataset
from co_jax.data.dataset import as_dataset
from co_jax.data.sources import ARRAYS
from co_jax.errors import UserError, require, unknown
from co_jax.options.user_code import forget_edited_files
from co_jax.radii import parse_epsilon
from co_jax.runs.run import Run

OWN = ("method", "model", "optimizer", "edited_code")
# A recipe's crops and flips suit photographs, and a flip would ruin digits or text.
NO_AUGMENTATION = ("augmentation.padding=0", "augmentation.flip=false")


def front_door[**P, T](call: Callable[P, T]) -> Callable[P, T]:
    """A public call. It reads the user's files anew, and leaves its process as it found it."""

    @functools.wraps(call)
    def entered(*arguments: P.args, **named: P.kwargs) -> T:
        progress = named.get("progress", True)
        require(
            isinstance(progress, int | np.bool_),
            f"`progress` is True or False, not a {type(progress).__name__}.",
        )
        forget_edited_files()  # here alone, so that an edit never reaches a sweep under way
        with compilation_cache.enabled():
            return call(*arguments, **named)

    return entered


def opened(run: Run | str | Path, data: Any = None, **own: Any) -> tuple[Run, str | None]:
    """The run, with any arrays that are given; and the data's name or path, if that is given."""
    for name in own.keys() - {*OWN}:
        raise unknown("argument", name, OWN)
    source, dataset = given_data(data)
    if not isinstance(run, Run):
        require(isinstance(run, str | Path), f"A {type(run).__name__} is not a run or its folder.")
        run = Run.open(run, **own)
    else:
        for name in (name for name, value in own.items() if value is not None):
            raise UserError(f"A Run has its `{name}` already. Pass that to Run.open.")
    return (dataclasses.replace(run, given_data=dataset), None) if dataset else (run, source)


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
