"""Reads a PyTorch state dict as NumPy arrays, without running any code that the file holds."""

import functools
import itertools
import json
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

from co_jax.errors import UserError, require
from co_jax.interop.layout import METADATA_KEY
from co_jax.interop.unwrapping import State, Stored, Unwrapped, unwrap

TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".model", ".tar")
FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
DEEPEST, WIDEST = 8, 100_000  # containers in containers, which in a pickle can hold themselves


class WeightFile(NamedTuple):
    network: Unwrapped  # at the file's own precision
    settings: dict[str, Any]  # the model's fields, if we exported it


def read_weight_file(path: Path, checkpoint: str | None = None) -> WeightFile:
    """`checkpoint` names the entry to read, in a file that holds several sets of weights."""
    if path.suffix == ".safetensors":
        state, settings = _read_safetensors(path)
        return WeightFile(unwrap({"": state}, checkpoint), settings)
    require(
        set(TORCH_SUFFIXES) & set(path.suffixes),
        f"Its name must end in one of .safetensors, {', '.join(TORCH_SUFFIXES)}.",
    )
    return WeightFile(unwrap(dict(_state_dicts(_unpickle(path))), checkpoint), {})


def _not_floats(key: str, kind: object) -> UserError:
    return UserError(f"{key!r} is {kind}. Save weights as float32, float16 or bfloat16 tensors.")


def _read_safetensors(path: Path) -> tuple[State, dict[str, Any]]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            settings = dict(json.loads((file.metadata() or {}).get(METADATA_KEY, "{}")))
        entries = safetensors.deserialize(path.read_bytes())
    except (safetensors.SafetensorError, TypeError, ValueError) as error:
        raise UserError(f"It is truncated or damaged ({error}). Copy it again.") from None

    def stored(key: str, entry: dict[str, Any]) -> Stored:
        def read() -> np.ndarray:
            if entry["dtype"] not in FLOATS:
                raise _not_floats(key, entry["dtype"])
            return np.frombuffer(entry["data"], FLOATS[entry["dtype"]]).reshape(entry["shape"])

        return Stored(len(entry["shape"]), "F" in entry["dtype"], read)

    return {key: stored(key, entry) for key, entry in sorted(entries)}, settings


class _Skipped:
    """Stands in for what training scripts save beside weights. It keeps and runs nothing."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


_PATHS = "PosixPath WindowsPath PurePosixPath PureWindowsPath"
_SKIPPED = {
    "argparse": "Namespace",
    "builtins": "bytes dict float frozenset int list range slice",
    "datetime": "date datetime timedelta timezone",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "_reconstruct scalar",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy.random._mt19937": "MT19937",
    "numpy.random._pcg64": "PCG64",
    "numpy.random._pickle": "__bit_generator_ctor __generator_ctor __randomstate_ctor",
    "numpy.random.bit_generator": "SeedSequence __pyx_unpickle_SeedSequence",
    "pathlib": _PATHS,
    "pathlib._local": _PATHS,  # Python 3.13
    "random": "Random",
    "torch.torch_version": "TorchVersion",
    "types": "SimpleNamespace",
}
_STAND_INS: list[Any] = [
    *((_Skipped, f"{home}.{name}") for home, names in _SKIPPED.items() for name in names.split()),
    # PyTorch's reader fills only plain containers.
    (lambda *_: {}, "collections.defaultdict"),
    (lambda *_: [], "collections.deque"),
]


def _unpickle(path: Path) -> Any:
    try:
        import torch
    except ImportError:
        raise UserError(
            "Reading it needs PyTorch. Run `pip install torch`, or pass a .safetensors file."
        ) from None

    cure = "Save it with torch.save(model.state_dict(), path)."
    try:
        with torch.serialization.safe_globals(_STAND_INS), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL ([\w.]{1,100})", str(error))
        cause = f"holds a pickled {named[1]}" if named else "is damaged, or holds pickled objects"
        raise UserError(f"It {cause}, and pickled code is never run. {cure}") from None
    except PermissionError:
        raise
    except Exception:  # a damaged pickle can raise anything
        raise UserError(f"It is truncated, damaged or not a state dict. {cure}") from None


def _state_dicts(content: Any) -> Iterator[tuple[str, State]]:
    """Every mapping that has tensors, by the way to it through mappings and lists."""
    import torch

    kinds = (Mapping, list, tuple)
    require(
        isinstance(content, kinds), f"It holds a {type(content).__name__}. Save model.state_dict()."
    )
    level = [("", content)]
    for _ in range(DEEPEST):
        for way, mapping in (each for each in level if isinstance(each[1], Mapping)):
            if state := {
                str(key): Stored(x.ndim, x.is_floating_point(), functools.partial(_array, key, x))
                for key, x in mapping.items()
                if isinstance(x, torch.Tensor)
            }:
                yield way, state
        inner = (
            (f"{way}{key}.", value)
            for way, each in level
            for key, value in (each.items() if isinstance(each, Mapping) else enumerate(each))
            if isinstance(value, kinds)
        )
        level = list(itertools.islice(inner, WIDEST))


def _array(key: str, tensor: Any) -> np.ndarray:
    import torch

    floats = {getattr(torch, np.dtype(dtype).name): dtype for dtype in FLOATS.values()}
    if tensor.dtype not in floats or tensor.layout != torch.strided or tensor.is_meta:
        raise _not_floats(key, f"{tensor.dtype}, {tensor.layout}, on {tensor.device}")
    return tensor.detach().double().numpy().astype(floats[tensor.dtype])
