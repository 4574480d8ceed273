"""Reads a PyTorch state dict as NumPy arrays, without running any code that the file holds.

A network lies in one state dict, under a *root*: the prefix that its wrappers put on its keys.
"""

import functools
import itertools
import json
import os
import pickle
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

from co_jax.errors import UserError, require
from co_jax.interop.layout import FIRST_KERNEL, LAST_KERNEL, METADATA_KEY, Tensors

# By subject, the arguments of `load_weights` that answer. A command names its flags instead.
CURES = {
    "checkpoint": "Choose one with checkpoint=NAME.",
    "normalisation": (
        "Give the Network its mean and deviation, or pass stated=['normalisation'] for raw pixels."
    ),
    "shortcut": "Give the model shortcut='raw', or pass stated=['shortcut'] for 'activated'.",
}
USUAL_NAMES = ("state_dict", "model", "model_state_dict", "net", "best", "last")
PARALLEL = re.compile(r"(?<![^.])(module|_orig_mod)\.")  # left by DataParallel and torch.compile
MEAN = re.compile(r"((?:.*\.)?)((?:new|pixel|image|img|input|data|)_|)(?:mean|mu)")
# Batch norm's count of batches, and a block that TRADES's WideResNet stores and does not call.
NEVER_USED = re.compile(r".*\.num_batches_tracked|sub_block1\..*")
TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".model", ".tar")
FLOATS: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
}
DEEPEST, WIDEST = 8, 100_000  # containers in containers, which in a pickle can hold themselves


class Undecided(UserError):
    """Asks the user for what a weight file leaves open."""

    def __init__(self, subject: str, cause: str) -> None:
        super().__init__(subject, cause)
        self.subject, self.cause = subject, cause

    def __str__(self) -> str:
        return f"{self.cause} {CURES[self.subject]}"


class Stored(NamedTuple):
    """A tensor that is converted only if it is needed."""

    rank: int
    is_float: bool
    read: Callable[[], np.ndarray]


State = dict[str, Stored]


class Unwrapped(NamedTuple):
    tensors: Tensors  # under the network's own keys
    normalisation: Tensors  # the input's mean and then its deviation, or nothing
    notes: tuple[str, ...]


class _Place(NamedTuple):
    name: str  # the way to it through the file, with dots
    state: State  # without other networks' tensors
    root: str


def unwrap(states: Mapping[str, State], checkpoint: str | None) -> Unwrapped:
    """`states` are named by the way to them, with a dot after each step."""
    require(states, "It holds no tensors under names. Save model.state_dict().")
    places = [place for way, state in states.items() for place in _places(way, state)]
    if not places:  # so that the refusal can name the keys that do not fit
        way = max(states, key=lambda each: len(states[each]))
        state = _without_parallel(states[way])
        shared = os.path.commonprefix([*state])  # noqa: RUF071 (these are no paths)
        places = [_Place(way[:-1], state, _parent(f"{shared}."))]
    if checkpoint is not None:
        places = _named(places, checkpoint)
    usual = _most_usual(places)
    found = _read(usual[0])
    others = [place for place in places if place is not usual[0] and not _holds(place, found)]
    if {each.name for each in others} & {each.name for each in usual}:
        names = sorted(place.name for place in usual)
        listed = f"{'both ' * (len(names) == 2)}{', '.join(names[:-1])} and {names[-1]}"
        raise Undecided("checkpoint", f"It holds weights under {listed}.")
    if checkpoint is None and not others:
        return found
    note = f"The weights {f'under {usual[0].name!r}' if usual[0].name else 'at its top'} were read"
    note += f", not those under {some(each.name for each in others)}." if others else "."
    return found._replace(notes=(note, *found.notes))


def some(keys: Iterable[str]) -> str:
    ordered = sorted(keys)
    more = f" and {len(ordered) - 2} more" if len(ordered) > 2 else ""
    return ", ".join(map(repr, ordered[:2])) + more


def _parent(prefix: str) -> str:
    """That of `a.b.` is `a.`."""
    return prefix[: prefix.rfind(".", 0, -1) + 1]


def _without_parallel(state: State) -> State:
    plain: State = {}
    for key, value in state.items():
        first = plain.setdefault(PARALLEL.sub("", key), value)
        require(
            first is value or not value.is_float or np.array_equal(first.read(), value.read()),
            "It holds a key both with and without `module.`, and they differ. Save one model.",
        )
    return plain


def _places(way: str, state: State) -> Iterator[_Place]:
    """A root has a network's first layer and its last directly under it."""
    state = _without_parallel(state)

    def prefixes(kernel: str, rank: int) -> set[str]:
        keys = (key for key, value in state.items() if value.rank == rank)
        return {m[1] for key in keys if (m := re.fullmatch(rf"(|.*?\.)({kernel})\.weight", key))}

    roots = sorted(prefixes(FIRST_KERNEL, 4) & prefixes(LAST_KERNEL, 2), key=len, reverse=True)
    owners = {key: next(filter(key.startswith, roots), None) for key in state}
    for root in reversed(roots):
        own = {key: value for key, value in state.items() if owners[key] in (root, None)}
        yield _Place((way + root)[:-1], own, root)


def _named(places: Sequence[_Place], checkpoint: str) -> list[_Place]:
    names = {checkpoint, PARALLEL.sub("", checkpoint)}
    exact = [place for place in places if place.name in names]
    found = exact or [each for each in places if any(f".{n}." in f".{each.name}." for n in names)]
    choices = ", ".join(sorted(place.name for place in places if place.name))
    cure = f"Choose from: {choices}." if len(places) > 1 else "Name no checkpoint."
    require(found, f"It has no weights under {checkpoint!r}. {cure}")
    return found


def _most_usual(places: Sequence[_Place], depth: int = 0) -> Sequence[_Place]:
    """Where their ways part, a usual name goes before no name, and that before others, as `ema`."""
    steps = ["".join(place.name.split(".")[depth : depth + 1]) for place in places]
    ways = {*steps} & {*USUAL_NAMES} or {*steps} & {""} or {*steps}
    kept = [place for place, step in zip(places, steps, strict=True) if step in ways]
    return _most_usual(kept, depth + 1) if len(ways) == 1 and ways != {""} else kept


def _holds(place: _Place, found: Unwrapped) -> bool:
    """Whether it is a second copy of those weights."""
    try:
        other = _read(place)
    except UserError:
        return False
    ours, theirs = (
        each.tensors | dict(zip(("mean", "std"), each.normalisation.values(), strict=False))
        for each in (found, other)
    )
    return ours.keys() == theirs.keys() and all(np.array_equal(ours[k], theirs[k]) for k in ours)


def _read(place: _Place) -> Unwrapped:
    _, state, root = place
    pairs = [{key: state[key].read() for key in pair} for pair in _normalisations(state, root)]
    for pair in pairs[1:]:
        require(
            all(map(np.array_equal, pair.values(), pairs[0].values())),
            f"It normalises by both {min(pairs[0])!r} and {min(pair)!r}. Save it with one.",
        )
    tensors, beside = {}, []
    for key, value in state.items():
        own = key.removeprefix(root)
        is_count = not value.is_float and not ("." in own and key.startswith(root))
        if is_count or NEVER_USED.fullmatch(own) or any(key in pair for pair in pairs):
            continue
        if key.startswith(root):
            tensors[own] = value.read()
        else:
            require(
                not _is_in_sequence(key, root),
                f"It has {key!r}, which runs in sequence with the network, and which a built-in "
                "model does not use. Pass the PyTorch module itself.",
            )
            beside.append(key)
    notes = (f"What lies beside the network was not read: {some(beside)}.",) if beside else ()
    return Unwrapped(tensors, pairs[0] if pairs else {}, notes)


def _is_in_sequence(key: str, root: str) -> bool:
    """Whether they part at two numbers, as the layers of a `torch.nn.Sequential` do."""
    steps = zip(key.split("."), root.split("."), strict=False)
    return next((a.isdecimal() and b.isdecimal() for a, b in steps if a != b), False)


def _normalisations(state: State, root: str) -> Iterator[tuple[str, str]]:
    """Buffers of the network or a wrapper of it, or of a layer of those that has no others."""
    for mean in filter(None, map(MEAN.fullmatch, state)):
        owner, stem = mean.groups()
        for pair in ((mean[0], owner + stem + name) for name in ("std", "sigma")):
            is_alone = {key for key in state if key.startswith(owner)} == {*pair}
            if pair[1] in state and (root.startswith(owner) or (is_alone and _leads(owner, root))):
                yield pair


def _leads(layer: str, root: str) -> bool:
    """Whether it belongs to the network or a wrapper of it, and is not numbered after it."""
    parent = _parent(layer)
    own, networks = (each.removeprefix(parent).partition(".")[0] for each in (layer, root))
    is_later = own.isdecimal() and int(own) > (int(networks) if networks.isdecimal() else 0)
    return root.startswith(parent) and not is_later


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
        start = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
        with path.open("rb") as file:
            require(
                file.read(len(start)) != start,
                "It has the format from before PyTorch 1.6, which PyTorch now reads only by "
                "running any code in it. If you trust the file, convert it with "
                "torch.save(torch.load(path, 'cpu', weights_only=False), new_path).",
            )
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
