"""Lets a run of an earlier format go on as it began."""

from typing import Any

import jax
import numpy as np
from flax import traverse_util

from co_jax import settings
from co_jax.methods import Atas
from co_jax.metrics import SINCE_FORMAT_5
from co_jax.runs.checkpoints import Checkpoint
from co_jax.types import Method, PyTree

METHOD_STATES = ("method/", "guard/sound/method/")


def method_as_begun(method: Method, first_format: int) -> Method:
    """Before format 5, ATAS's steps were multiples of the radius."""
    units = {node.unit for node in settings.nodes(method) if isinstance(node, Atas)}
    if first_format < 5 and units == {Atas.unit}:
        return settings.replace_everywhere(method, Atas, unit=None)
    return method


def upgraded(
    checkpoint: Checkpoint, template: PyTree, trained: np.ndarray, held_out: np.ndarray
) -> dict[str, Any]:
    """Its arrays as format 5 has them. The last two are the images' positions in the data set.

    Before, Optax knew an NNX parameter by one dotted name, and `Batch.indices` counted only the
    images that train. A total that was not kept is unknown for the rest of its epoch.
    """
    unknown = dict.fromkeys(SINCE_FORMAT_5, np.float32("nan"))
    saved = {**checkpoint.arrays, "totals": unknown | (checkpoint.arrays.get("totals") or {})}
    if checkpoint.notes.get("format_version", 4) >= 5:
        return saved
    arrays = traverse_util.flatten_dict(saved, sep="/")
    undotted = {name.replace(".", "/"): array for name, array in arrays.items()}
    positions = np.concatenate([trained, held_out])
    for path, wanted in jax.tree.leaves_with_path(template):
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        if (array := arrays.get(name, undotted.get(name))) is not None:
            is_methods = f"{name}/".startswith(METHOD_STATES)
            arrays[name] = _by_position(array, wanted.shape, positions) if is_methods else array
    return traverse_util.unflatten_dict(arrays, sep="/")


def _by_position(array: np.ndarray, shape: tuple[int, ...], positions: np.ndarray) -> np.ndarray:
    """Moves each image's row to its position. Held-out images that had none get zeros."""
    if len(positions) not in shape or array.ndim != len(shape):
        return array
    axis = shape.index(len(positions))
    rows = np.moveaxis(array, axis, 0)
    moved = np.zeros((len(positions), *rows.shape[1:]), array.dtype)
    moved[positions[: len(rows)]] = rows[: len(positions)]
    return np.moveaxis(moved, 0, axis)
