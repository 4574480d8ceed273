"""Finds a network among a file's tensors, with the normalisation in front of it.

A network lies in one state dict, under a *root*: the prefix that its wrappers put on its keys.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from co_jax.errors import UserError, require
from co_jax.interop.dialects import FIRST_KERNEL, LAST_KERNEL
from co_jax.interop.layout import Tensors
from co_jax.interop.undecided import Undecided

USUAL_NAMES = ("state_dict", "model", "model_state_dict", "net", "best", "last")
PARALLEL = re.compile(r"(?<![^.])(module|_orig_mod)\.")  # left by DataParallel and torch.compile
MEAN = re.compile(r"((?:.*\.)?)((?:new|pixel|image|img|input|data|)_|)(?:mean|mu)")
# Batch norm's count of batches, and a block that TRADES's WideResNet stores and does not call.
NEVER_USED = re.compile(r".*\.num_batches_tracked|sub_block1\..*")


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
