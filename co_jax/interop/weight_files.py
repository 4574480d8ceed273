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

from co_jax.errors import UserError, require
from co_jax.interop.layout import METADATA_KEY, Tensors
from co_jax.interop.undecided import Undecided

TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".model", ".tar")
WRAPPERS = ("state_dict", "model", "model_state_dict", "net", "best", "last")
FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
COUNTER = ".num_batches_tracked"  # batch norm's count of batches, which no output depends on


class WeightFile(NamedTuple):
    tensors: Tensors  # at the file's own precision
    settings: dict[str, Any]  # the model's fields, if we exported it
    notes: tuple[str, ...] = ()


def read_weight_file(path: Path, checkpoint: str | None = None) -> WeightFile:
    """`checkpoint` names the entry to read, in a file that holds several sets of weights."""
    if path.suffix == ".safetensors":
        require(checkpoint is None, "It holds one set of weights. Name no checkpoint.")
        return _read_safetensors(path)
    require(
        set(TORCH_SUFFIXES) & set(path.suffixes),
        f"Its name must end in one of .safetensors, {', '.join(TORCH_SUFFIXES)}.",
    )
    state, notes = _unwrap(_unpickle(path), checkpoint)
    return WeightFile(_as_arrays(state), {}, notes)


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


def _holds_weights(value: Any) -> bool:
    """Tells a state dict, however wrapped, from scores or flags that are saved under `best`."""
    return isinstance(value, Mapping) and (
        not value
        or any(getattr(entry, "ndim", 0) > 1 for entry in value.values())
        or any(_holds_weights(value.get(key)) for key in WRAPPERS)
    )


def _unwrap(content: Any, checkpoint: str | None) -> tuple[Mapping[Any, Any], tuple[str, ...]]:
    """The state dict, and a note for each choice that was made on the way to it."""
    if not isinstance(content, Mapping):
        raise UserError(f"It holds a {type(content).__name__}. Save model.state_dict().")
    if checkpoint is not None and _holds_weights(content.get(checkpoint)):
        return _unwrap(content[checkpoint], None)[0], (
            f"The weights under {checkpoint!r} were read.",
        )
    names = [key for key in WRAPPERS if _holds_weights(content.get(key))]
    if checkpoint is not None and len(names) != 1:
        cure = f"Choose from: {', '.join(names)}." if names else "Name no checkpoint."
        raise UserError(f"It has no weights under {checkpoint!r}. {cure}")
    if len(names) > 1:
        raise Undecided("checkpoint", f"It holds weights under both {' and '.join(names)}.")
    if not names:
        return content, ()
    state, notes = _unwrap(content[names[0]], checkpoint)
    others = [
        repr(key)
        for key, value in content.items()
        if key != names[0] and isinstance(value, Mapping) and value.keys() == state.keys()
    ]
    if others:  # such as a running average
        notes += (
            f"The weights under {names[0]!r} were read, not those under {', '.join(others)}.",
        )
    return state, notes


def _as_arrays(state: Mapping[Any, Any]) -> Tensors:
    import torch

    floats = {getattr(torch, np.dtype(dtype).name): dtype for dtype in FLOATS.values()}
    tensors = {}
    for key, value in state.items():
        if str(key).endswith(COUNTER) or not isinstance(value, torch.Tensor):
            continue
        if not value.is_floating_point() and "." not in str(key):  # a count or a random state
            continue
        if value.dtype not in floats or value.layout != torch.strided or value.is_meta:
            raise _not_floats(key, f"{value.dtype}, {value.layout}, on {value.device}")
        tensors[str(key)] = value.detach().double().numpy().astype(floats[value.dtype])
    if state and not tensors:
        raise UserError(
            f"{next(iter(state))!r} is not a tensor. Save the state dict alone or under one of "
            f"{', '.join(WRAPPERS)}, or name its key as the checkpoint."
        )
    return tensors
