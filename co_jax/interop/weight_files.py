"""Reads a PyTorch state dict as NumPy arrays, without running any code that the file holds."""

import json
import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

from co_jax.errors import UserError
from co_jax.interop.layout import METADATA_KEY

WRAPPERS = ("state_dict", "model", "model_state_dict", "net")
PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")  # left by DataParallel and torch.compile
FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
COUNTER = ".num_batches_tracked"  # batch norm's count of batches, which no output depends on


class WeightFile(NamedTuple):
    tensors: dict[str, np.ndarray]  # at the file's own precision
    settings: dict[str, Any]  # the model's fields, if we exported it


def read_weight_file(path: Path) -> WeightFile:
    if not path.is_file():
        raise UserError("There is no such file. Pass a .safetensors, .pt or .pth file.")
    if path.suffix == ".safetensors":
        tensors, settings = _read_safetensors(path)
    elif {".pt", ".pth"} & set(path.suffixes):
        tensors, settings = _read_torch(path), {}
    else:
        raise UserError("Its name must end in .safetensors, .pt or .pth.")
    plain = {PREFIXES.sub("", key): value for key, value in tensors.items()}
    if len(plain) != len(tensors):
        raise UserError("It holds a key both with and without `module.`. Save one model.")
    return WeightFile(plain, settings)


def _not_floats(key: str, kind: object) -> UserError:
    return UserError(f"{key!r} is {kind}. Save weights as float32, float16 or bfloat16 tensors.")


def _read_safetensors(path: Path) -> WeightFile:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            settings = dict(json.loads((file.metadata() or {}).get(METADATA_KEY, "{}")))
        entries = safetensors.deserialize(path.read_bytes())
    except (safetensors.SafetensorError, TypeError, ValueError) as error:
        raise UserError(f"It is truncated or damaged ({error}). Copy it again.") from None
    tensors = {}
    for key, entry in sorted(entries):
        if key.endswith(COUNTER):
            continue
        if entry["dtype"] not in FLOATS:
            raise _not_floats(key, entry["dtype"])
        tensors[key] = np.frombuffer(entry["data"], FLOATS[entry["dtype"]]).reshape(entry["shape"])
    return WeightFile(tensors, settings)


class _Skipped:
    """Stands in for what training scripts save beside weights: NumPy scores, and their flags."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


_SKIPPED = (
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
)


def _read_torch(path: Path) -> dict[str, np.ndarray]:
    try:
        import torch
    except ImportError:
        raise UserError(
            "Reading it needs PyTorch. Run `pip install torch`, or pass a .safetensors file."
        ) from None

    stand_ins: list[Any] = [(_Skipped, name) for name in _SKIPPED]
    try:
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(
            "It is damaged, or holds pickled objects, which are never run. "
            "Save it with torch.save(model.state_dict(), path)."
        ) from None
    except PermissionError:
        raise
    except Exception:  # a damaged pickle can raise anything
        raise UserError(
            "It is truncated, damaged or not a state dict. "
            "Save it with torch.save(model.state_dict(), path)."
        ) from None

    floats = {getattr(torch, np.dtype(dtype).name): dtype for dtype in FLOATS.values()}
    tensors = {}
    for key, value in _unwrap(content).items():
        if str(key).endswith(COUNTER):
            continue
        if not isinstance(value, torch.Tensor):
            raise UserError(
                f"{key!r} is not a tensor. Save the state dict alone, or under one of the keys "
                f"{', '.join(WRAPPERS)}."
            )
        if value.dtype not in floats or value.layout != torch.strided or value.is_meta:
            raise _not_floats(key, f"{value.dtype}, {value.layout}, on {value.device}")
        tensors[str(key)] = value.detach().double().numpy().astype(floats[value.dtype])
    return tensors


def _unwrap(content: Any) -> Mapping[Any, Any]:
    if not isinstance(content, Mapping):
        raise UserError(f"It holds a {type(content).__name__}. Save model.state_dict().")
    wrappers = [key for key in WRAPPERS if isinstance(content.get(key), Mapping)]
    if len(wrappers) > 1:
        raise UserError(f"It holds both {' and '.join(wrappers)}. Save the one that you mean.")
    return _unwrap(content[wrappers[0]]) if wrappers else content
