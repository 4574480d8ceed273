"""Finds a method or model by its built-in name, or in a user's own file."""

import dataclasses
import functools
import importlib.util
import sys
import zlib
from pathlib import Path
from typing import Any

import flax.linen as nn

from co_jax._core import settings
from co_jax.errors import UserError, choose, require, unknown
from co_jax.models import MODELS
from co_jax.options.presets import METHODS
from co_jax.types import Method


def is_users_own(name: str) -> bool:
    return ":" in name


def is_same_part(first: str, second: str) -> bool:
    """Whether two names differ only in how they reach the user's file."""

    def essence(name: str) -> tuple[str, str]:
        module, _, attribute = name.rpartition(":")
        return Path(module).name.removesuffix(".py").rpartition(".")[2], attribute

    return essence(first) == essence(second)


@functools.cache
def _load_file(file: Path) -> str:
    """Imports it under a name of its own, as another module may have the file's name."""
    name = f"{file.stem}_{zlib.crc32(bytes(file)):x}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.path.append(str(file.parent))  # for the files beside it
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return name


def import_attribute(name: str) -> Any:
    """`module:attribute` or `path/to/file.py:attribute`."""
    module_name, _, attribute = name.rpartition(":")
    if module_name.endswith(".py"):
        file = Path(module_name).expanduser().resolve()
        require(file.is_file(), f"There is no file {file}. Check the path in {name!r}.")
        module_name = _load_file(file)
    require(module_name.strip(".") == module_name != "", f"Write {name!r} as module:attribute.")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise UserError(
            f"Cannot import {name!r}: {error}. Run from the file's folder, put that on "
            "PYTHONPATH, or write path/to/file.py:attribute."
        ) from None
    if not hasattr(module, attribute):
        offered = [key for key, value in vars(module).items() if dataclasses.is_dataclass(value)]
        raise unknown("attribute", attribute, offered)
    return getattr(module, attribute)


def _instance(name: str) -> Any:
    """A class is built with its defaults."""
    value = import_attribute(name)
    return value() if isinstance(value, type) else value


def find_method(name: str) -> Method:
    if not is_users_own(name):
        return choose("method", name, METHODS)
    method = _instance(name)
    require(
        settings.is_node(method)
        and all(hasattr(method, member) for member in ("attack", "init", "step")),
        f"{name} is not a method: a frozen dataclass with `attack`, `init` and `step`. "
        "To train against an attack, wrap it in co_jax.methods.Adversarial.",
    )
    return _checked_hashable(name, method)


def find_model(name: str) -> nn.Module:
    if not is_users_own(name):
        return choose("model", name, MODELS)
    model = _instance(name)
    require(isinstance(model, nn.Module), f"{name} is not a flax.linen.Module.")
    return _checked_hashable(name, model)


def _checked_hashable(name: str, part: Any) -> Any:
    try:
        hash(part)
    except TypeError:
        raise UserError(
            f"{name} can change: use @dataclass(frozen=True), and tuples in place of lists."
        ) from None
    return part
