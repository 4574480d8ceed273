"""How a built-in model's variables are named and laid out in PyTorch."""

import dataclasses
from typing import Any

import flax.linen as nn
import numpy as np

from co_jax.errors import UserError
from co_jax.models import MODELS

Tensors = dict[str, np.ndarray]

METADATA_KEY = "co_jax"  # of a safetensors header; its value is the model's settings as JSON
MEAN, DEVIATION = "mean", "std"  # the buffers of an exported model

_LEAVES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}


def model_name(module: nn.Module) -> str:
    for name, built_in in MODELS.items():
        if type(module) is type(built_in):  # a subclass may compute something else
            return name
    raise UserError(
        f"{type(module).__name__} is your own model, and has no PyTorch twin here. "
        f"Weights can be read for: {', '.join(MODELS)}."
    )


def model_settings(module: nn.Module) -> dict[str, Any]:
    """The fields that its PyTorch twin has too."""
    names = [field.name for field in dataclasses.fields(module)]
    return {
        name: getattr(module, name) for name in names if name not in ("dtype", "name", "parent")
    }


def torch_key(path: tuple[str, ...]) -> str:
    """("params", "layer2_0", "conv1", "kernel") is "layer2.0.conv1.weight"."""
    _, *modules, leaf = path
    layers = (module.replace("_", ".").replace("patch.embed", "patch_embed") for module in modules)
    return ".".join([*layers, _LEAVES.get(leaf, leaf)])


def torch_axes(rank: int) -> tuple[int, ...]:
    """The transposition from ours to PyTorch's: HWIO to OIHW, and IO to OI."""
    return {4: (3, 2, 0, 1), 2: (1, 0)}.get(rank, tuple(range(rank)))
