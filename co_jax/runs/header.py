"""A run's `config.json`, read with every field checked. Reading it runs none of the user's code."""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from co_jax import settings
from co_jax.data.description import DataDescription
from co_jax.data.resizing import Resizing
from co_jax.errors import UserError, require
from co_jax.options import resolve
from co_jax.options.classes import CLASSES
from co_jax.options.presets import PIECEWISE
from co_jax.runs.formats import (
    FORMAT_VERSION,
    is_named_as_own,
    with_added_fields,
    with_own_namesakes,
)

Code = dict[str, str]  # the digests of the user's own `method` and `model`


@dataclasses.dataclass(frozen=True)
class Header:
    format_version: int
    config: dict[str, Any]
    data: DataDescription
    steps_per_epoch: int
    environment: dict[str, Any]
    first_format_version: int  # that it began in
    code: dict[str, str] | None = None  # None if the run began before code was recorded
    traces: dict[str, str] = dataclasses.field(default_factory=dict)
    edits: tuple[dict[str, Any], ...] = ()  # each one's `after_epoch` and `code_before`


def read_header(file: Path) -> Header:
    try:
        saved = json.loads(file.read_bytes())
    except ValueError:
        saved = None
    version: Any = saved.get("format_version") if isinstance(saved, dict) else None
    require(
        isinstance(version, int),
        f"{file} is damaged, or is not a co_jax run's. Name another folder.",
    )
    require(
        version <= FORMAT_VERSION,
        f"{file.parent} has format version {version}, and this co_jax reads up to "
        f"{FORMAT_VERSION}. Upgrade co_jax.",
    )
    try:
        added: dict[str, Any] = {
            "first_format_version": version,
            "code": None,
            "traces": {},
            "edits": [],
        }
        return _checked(added | saved)
    except UserError as error:
        cause = str(error).removesuffix(".")
        raise UserError(f"{file} is damaged: {cause}. Mend that, or restore the file.") from None


def _checked(saved: dict[str, Any]) -> Header:
    _check_fields(saved, Header, "")
    config = with_added_fields(with_own_namesakes(saved["config"], saved["format_version"]))
    require(config.get(settings.TYPE_KEY) == "Config", "'config' is not a configuration")
    _check_node(config, "")
    require(saved["steps_per_epoch"] > 0, "'steps_per_epoch' must be above 0")
    # Building them checks the values' ranges. The user's own parts cannot be built.
    parts = (
        getattr(PIECEWISE, kind)
        if resolve.needs_own_code(config, kind)
        else resolve.restore_part(config, kind, None)
        for kind in resolve.KINDS
    )
    resolve.restore_config(config, *parts)
    read: dict[str, Any] = {"config": config, "data": DataDescription.from_json(saved["data"])}
    require(all("after_epoch" in edit for edit in saved["edits"]), "an edit lacks 'after_epoch'")
    return Header(**saved | read)


def _check_node(node: Mapping[str, Any], prefix: str, is_own: bool = False) -> None:
    name = node.get(settings.TYPE_KEY)
    require(isinstance(name, str), f"it lacks {prefix + settings.TYPE_KEY!r}")
    fields = {key: value for key, value in node.items() if key != settings.TYPE_KEY}
    if not is_own:
        require(name in CLASSES, f"{prefix[:-1]!r} cannot be a {name}")
        _check_fields(fields, CLASSES[str(name)], prefix)
    for key, child in fields.items():
        if isinstance(child, dict):
            is_part = not prefix and key in resolve.KINDS
            has_own_class = is_part and (is_named_as_own(node, key) or _has_unknown_class(child))
            _check_node(child, f"{prefix}{key}.", is_own or has_own_class)


def _has_unknown_class(node: Mapping[str, Any]) -> bool:
    children = (child for child in node.values() if isinstance(child, dict))
    is_unknown = str(node.get(settings.TYPE_KEY)) not in CLASSES
    return is_unknown or any(map(_has_unknown_class, children))


def _check_fields(saved: Mapping[str, Any], kind: type, prefix: str) -> None:
    hints = _hints(kind)
    for name in sorted(hints.keys() ^ saved.keys()):
        raise UserError(f"it {'lacks' if name in hints else 'has the unknown'} {prefix + name!r}")
    for name, hint in hints.items():
        require(_fits(hint, saved[name]), f"{prefix + name!r} cannot be {json.dumps(saved[name])}")
        if hint is DataDescription:
            _check_fields({"resizing": None} | saved[name], hint, f"{name}.")
        elif hint == Resizing | None and saved[name] is not None:
            _check_fields(saved[name], Resizing, f"{prefix}{name}.")


@functools.cache
def _hints(kind: type) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {name: hints[name] for name in settings.field_names(kind)}


def _fits(hint: Any, value: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(each, value) for each in arguments)
    if origin is Literal:
        return value in arguments
    if origin is tuple:
        return isinstance(value, list) and all(_fits(arguments[0], item) for item in value)
    if hint in (int, float, bool, str, types.NoneType):
        return isinstance(value, {float: int | float, bool: int}.get(hint, hint))
    # An attack may be a function of the user's, which is saved by name.
    is_record = origin is dict or typing.is_typeddict(hint) or dataclasses.is_dataclass(hint)
    return isinstance(value, dict) or (isinstance(value, str) and not is_record)
