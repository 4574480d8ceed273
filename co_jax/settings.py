"""Trees of frozen dataclasses as configuration: to JSON and back, compared, and set by path."""

import copy
import dataclasses
import functools
import hashlib
import inspect
import json
import math
import types
import typing
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import flax.linen as nn
import jax
import numpy as np

from co_jax.errors import UserError, choose, require, unknown
from co_jax.radii import parse_number

TYPE_KEY = "type"
# Flax's own bookkeeping, and what the trainer sets from the data and the device.
HIDDEN_MODULE_FIELDS = ("parent", "name", "num_classes", "dtype")
TRUTH = {"true": True, "false": False}
ARRAYS = "arrays of digest "  # begins all that is saved of a field that holds some
_DIGESTS: dict[int, bytes] = {}  # of JAX arrays, which cannot change, by their id


class UnknownFieldError(UserError):
    def __init__(self, message: str, path: str) -> None:
        super().__init__(message)
        self.path = path


def is_node(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def field_names(kind: type) -> list[str]:
    hidden = HIDDEN_MODULE_FIELDS if issubclass(kind, nn.Module) else ()
    return [
        field.name
        for field in dataclasses.fields(kind)
        if field.init and field.metadata.get("setting", True) and field.name not in hidden
    ]


def fields_of(node: Any) -> dict[str, Any]:
    return {name: getattr(node, name) for name in field_names(type(node))}


def is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _holds_arrays(value: Any) -> bool:
    """Whether it is an array, a tree of them, or a class of them such as a trained classifier."""
    if is_node(value) and not getattr(type(value), "is_one_value", False):
        return False
    leaves = [x for x in jax.tree.leaves(value) if not isinstance(x, int | float | np.number)]
    return bool(leaves) and all(isinstance(leaf, np.ndarray | jax.Array) for leaf in leaves)


def array_fields(node: Any) -> list[str]:
    """Those that a step takes as arguments. A class that hashes in spite of them keeps them."""
    names = [name for name, value in fields_of(node).items() if _holds_arrays(value)]
    return [] if not names or is_hashable(node) else names


def children(node: Any) -> dict[str, Any]:
    """Its fields, less those that hold arrays."""
    held = array_fields(node)
    return {name: value for name, value in fields_of(node).items() if name not in held}


def _swapped(tree: Any, change: Callable[[Any], Any]) -> Any:
    """With `change` of each field of arrays, or gap for them. No `__post_init__` sees that."""
    if not is_node(tree):
        return tree
    held, made = array_fields(tree), tree
    for name, old in fields_of(tree).items():
        new = change(old) if name in held or old is _Gap else _swapped(old, change)
        if new is not old:
            made = copy.copy(made)
            object.__setattr__(made, name, new)
    return made


class _Gap:
    pass


def split_arrays[T](tree: T) -> tuple[T, list[Any]]:
    """What `jax.jit` can take as static, and what it must trace."""
    arrays: list[Any] = []
    return _swapped(tree, lambda value: arrays.append(value) or _Gap), arrays  # type: ignore[func-returns-value]


def with_arrays[T](tree: T, arrays: Sequence[Any]) -> T:
    """With these in place of those that it has, or that `split_arrays` took."""
    left = iter(arrays)
    return _swapped(tree, lambda _: next(left))


def as_key(tree: Any) -> Any:
    """It can be hashed and compared, as its arrays cannot."""
    return _swapped(tree, _arrays_digest)


def _arrays_digest(value: Any) -> str:
    total = hashlib.sha256()
    # The same weights are another teacher in another network, or behind another normalisation.
    for node in filter(is_node, jax.tree.leaves(value, is_leaf=is_node)):
        fixed = [
            f.name for f in dataclasses.fields(node) if not f.metadata.get("pytree_node", True)
        ]
        total.update(json.dumps([to_plain(getattr(node, name)) for name in fixed]).encode())
    for leaf in jax.tree.leaves(value):
        if not (found := _DIGESTS.get(id(leaf))):
            array = np.asarray(leaf)
            found = hashlib.sha256(
                f"{array.dtype}{array.shape}".encode() + array.tobytes()
            ).digest()
            if isinstance(leaf, jax.Array):
                _DIGESTS[id(leaf)] = found
                weakref.finalize(leaf, _DIGESTS.pop, id(leaf), None)
        total.update(found)
    return ARRAYS + total.hexdigest()[:16]


def nodes(tree: Any) -> Iterator[Any]:
    if is_node(tree):
        yield tree
        for child in children(tree).values():
            yield from nodes(child)


def replace_everywhere[T](tree: T, kind: type, **changes: Any) -> T:
    """Applies `changes` to every node of class `kind`."""
    if not is_node(tree):
        return tree
    node: Any = tree
    if not isinstance(node, kind):
        fields = children(node).items()
        changes = {name: replace_everywhere(child, kind, **changes) for name, child in fields}
    return dataclasses.replace(node, **changes)


def to_plain(value: Any) -> Any:
    if is_node(value):
        held = array_fields(value)
        fields = {
            name: _arrays_digest(child) if name in held else to_plain(child)
            for name, child in fields_of(value).items()
        }
        return {TYPE_KEY: type(value).__name__, **fields}
    if isinstance(value, tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, np.generic):
        return to_plain(value.item())
    if isinstance(value, float) and not math.isfinite(value):  # JSON has no such numbers
        return str(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    # A function or class in a user's own part is recorded by name, and never loaded by it.
    if isinstance(value, functools.partial):
        arguments = to_plain((value.func, *value.args, *value.keywords.items()))
        return f"partial {json.dumps(arguments)}"
    return getattr(value, "__qualname__", None) or type(value).__name__


def from_plain(plain: Any, template: Any, known: Mapping[str, Any]) -> Any:
    """Rebuilds a tree from `template`, and `known` classes or instances. It imports nothing."""
    if isinstance(plain, str) and plain.startswith(ARRAYS):
        require(
            _holds_arrays(template) and _arrays_digest(template) == plain,
            f"The run's method held {plain}, and yours holds others. Give it the same ones.",
        )
        return template
    if to_plain(template) == plain:
        return template
    if isinstance(plain, list):
        return tuple(from_plain(item, None, known) for item in plain)
    if plain in ("inf", "-inf", "nan") and not isinstance(template, str):
        return float(plain)
    if not isinstance(plain, dict):
        require(
            is_node(template) or not callable(template),
            f"The run used {plain} where your code now has {to_plain(template)}. Change it back.",
        )
        return plain
    if type(template).__name__ != plain[TYPE_KEY]:
        template = choose("part", plain[TYPE_KEY], known)
    fields = {
        name: from_plain(child, getattr(template, name, None), known)
        for name, child in plain.items()
        if name != TYPE_KEY
    }
    for name in sorted(fields.keys() - {field.name for field in dataclasses.fields(template)}):
        raise UserError(f"The run set {name}, which your {plain[TYPE_KEY]} lacks. Change it back.")
    return dataclasses.replace(template, **fields) if is_node(template) else template(**fields)


def class_names(plain: Any) -> Iterator[str]:
    if isinstance(plain, dict):
        yield plain[TYPE_KEY]
        for child in plain.values():
            yield from class_names(child)


def flatten(plain: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Values by the dotted paths that `assign` takes. A node's own path holds its class."""
    flat: dict[str, Any] = {}
    for name, value in plain.items():
        if isinstance(value, dict):
            flat[prefix + name] = value[TYPE_KEY]
            flat |= flatten(value, f"{prefix}{name}.")
        elif name != TYPE_KEY:
            flat[prefix + name] = value
    return flat


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    before, after = flatten(old), flatten(new)
    return {
        path: f"{path}: {json.dumps(before.get(path))} -> {json.dumps(after.get(path))}"
        for path in before | after
        if before.get(path) != after.get(path)
    }


def as_typed(plain: Any) -> str:
    """A recorded value, as `assign` takes it."""
    if isinstance(plain, list):
        return ",".join(map(as_typed, plain)) or "none"
    return plain if isinstance(plain, str) else json.dumps(plain).replace("null", "none")


def path_of(assignment: str) -> str:
    """The `a.b` of `a.b=value`."""
    return assignment.partition("=")[0].strip()


def assign[T](
    tree: T, assignments: Sequence[str], parts: Mapping[Any, Mapping[str, Any]] | None = None
) -> T:
    """Applies each `a.b=value`. `parts` names the values that a field of a given type may take.

    A node takes all its changes at once, so fields that must agree can change together.
    """
    texts = {}
    for assignment in assignments:
        path, equals, text = (piece.strip() for piece in assignment.partition("="))
        require(equals, f"The setting {assignment!r} has no value. Write it as field=value.")
        texts[path] = text
    return _assign(tree, "", texts, parts or {})


def _assign(node: Any, prefix: str, texts: Mapping[str, str], parts: Mapping[Any, Any]) -> Any:
    changes = {}
    for name in dict.fromkeys(path.removeprefix(prefix).partition(".")[0] for path in texts):
        path = prefix + name
        if not is_node(node):
            raise UnknownFieldError(f"Unknown field {path!r}: {prefix[:-1]} has no fields.", path)
        fields = children(node)
        if name not in fields:
            error = unknown("field", path, (prefix + field for field in fields))
            raise UnknownFieldError(str(error), path)
        is_set = path in texts
        value = _parse_field(node, name, path, texts[path], parts) if is_set else fields[name]
        deeper = {other: text for other, text in texts.items() if other.startswith(f"{path}.")}
        changes[name] = _assign(value, f"{path}.", deeper, parts)
    return dataclasses.replace(node, **changes) if changes else node


def _parse_field(node: Any, name: str, path: str, text: str, parts: Mapping[Any, Any]) -> Any:
    hint = typing.get_type_hints(type(node))[name]
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    expected, is_signed = [], not _is_built_in(type(node), name)
    options, old = typing.get_args(hint) if is_union else [hint], getattr(node, name)
    if text.lower() == "none" and (old is None or type(None) in options):  # before it is a `str`
        return None
    for option in options:
        try:
            return _parse(option, text, parts, is_signed)
        except (ValueError, KeyError):
            expected.append(_describe(option, path, parts, is_signed))
    # A model card repeats what a run recorded, which does not tell a text from a function's name.
    if is_signed and text == as_typed(to_plain(old)):
        return old
    raise UserError(f"{path} cannot be {text!r}. Give {', or '.join(filter(None, expected))}.")


def _is_built_in(kind: type, name: str) -> bool:
    """Whether the field is ours, as it stays in a user's subclass. None of ours is negative."""
    ours = (each for each in kind.__mro__ if each.__module__.startswith("co_jax."))
    return any(name in inspect.get_annotations(each) for each in ours)


def _named_values(hint: Any, parts: Mapping[Any, Any]) -> Mapping[str, Any] | None:
    if typing.get_origin(hint) is Literal:
        return {str(value).lower(): value for value in typing.get_args(hint)}
    return {bool: TRUTH, type(None): {"none": None}, **parts}.get(hint)


def _parse(hint: Any, text: str, parts: Mapping[Any, Any], is_signed: bool) -> Any:
    if (named := _named_values(hint, parts)) is not None:
        return named["none" if text == "null" else text.lower()]
    if hint == tuple[str, ...] and text.lower() == "none":
        return ()
    if typing.get_origin(hint) is tuple:
        inner = text[1:-1] if text[:1] + text[-1:] in ("()", "[]") else text
        items, kinds = inner.rstrip(", ").split(","), typing.get_args(hint)
        kinds = kinds[:1] * len(items) if kinds[-1] is Ellipsis else kinds
        pairs = zip(kinds, items, strict=True)
        return tuple(_parse(kind, item.strip(), parts, is_signed) for kind, item in pairs)
    if hint is str:
        return text
    number = parse_number(text)
    if hint in (int, float) and (is_signed or number >= 0) and hint(number) == number:
        return hint(number)
    raise ValueError(text)


def _describe(hint: Any, path: str, parts: Mapping[Any, Any], is_signed: bool) -> str:
    if (named := _named_values(hint, parts)) is not None:
        return " | ".join(named)
    if typing.get_origin(hint) is tuple:
        return "a list with commas"
    least = "" if is_signed else " of at least 0"
    numbers = {int: f"a whole number{least}", float: f"a number{least}"}
    return numbers.get(hint, f"one of its fields, as {path}.FIELD=value (a dry run lists them)")
