"""Finds a method, model or measurement: by a built-in name, in a user's file, or as an object."""

import dataclasses
import importlib.util
import inspect
import sys
import zlib
from pathlib import Path
from typing import Any

import flax.linen as nn
import optax

from co_jax import settings
from co_jax.errors import UserError, choose, require, unknown
from co_jax.models import MODELS
from co_jax.models.nnx_model import NNXModel, is_nnx_module
from co_jax.optimizers import OptaxOptimizer, Optimizer
from co_jax.options.fingerprints import digest_of
from co_jax.options.presets import METHODS
from co_jax.types import Measurement, Method

OBJECT_PREFIX = "python:"  # begins the name of a part that was given as an object
_loaded: dict[Path, bytes] = {}


def is_users_own(name: str) -> bool:
    return ":" in name


def is_same_part(first: str, second: str) -> bool:
    """Whether two names differ only in how they reach the user's file."""

    def essence(name: str) -> tuple[str, str]:
        module, _, attribute = name.rpartition(":")
        return Path(module).name.removesuffix(".py").rpartition(".")[2], attribute

    return essence(first) == essence(second)


def forget_edited_files() -> None:
    for file, content in list(_loaded.items()):
        if not file.is_file() or file.read_bytes() != content:
            del _loaded[file]


def _load_file(file: Path) -> str:
    """Imports it once, under a name of its own, as another module may have the file's name."""
    name = f"{file.stem}_{zlib.crc32(bytes(file)):x}"
    if file in _loaded:
        return name
    content = file.read_bytes()
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.path.append(str(file.parent))  # for the files beside it
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    _loaded[file] = content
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
        offered = [
            key
            for key, value in vars(module).items()
            if dataclasses.is_dataclass(value) or inspect.getmodule(value) is module
        ]
        raise unknown("attribute", attribute, offered)
    return getattr(module, attribute)


def instance_of(given: Any) -> Any:
    """A class is built with its defaults."""
    value = import_attribute(given) if isinstance(given, str) else given
    if not isinstance(value, type):
        return value
    try:
        return value()
    except TypeError as error:
        raise UserError(f"Cannot build {value.__name__} ({error}). Pass an instance.") from None


def _called(given: Any) -> str:
    return given if isinstance(given, str) else f"A {type(given).__name__}"


def find_method(given: str | Method) -> Method:
    if isinstance(given, str) and not is_users_own(given):
        return choose("method", given, METHODS)
    method = instance_of(given)
    require(
        settings.is_node(method)
        and all(hasattr(method, member) for member in ("attack", "init", "step")),
        f"{_called(given)} is not a method: a frozen dataclass with `attack`, `init` and `step`. "
        "To train against an attack, wrap it in co_jax.methods.Adversarial.",
    )
    require(
        settings.is_hashable(settings.as_key(method)),
        f"{_called(given)} can change: use @dataclass(frozen=True), and tuples in place of lists "
        "and dicts that hold anything but arrays.",
    )
    return method


def find_model(given: Any) -> nn.Module:
    if isinstance(given, str) and not is_users_own(given):
        return choose("model", given, MODELS)
    model = as_linen(instance_of(given))
    require(
        isinstance(model, nn.Module),
        f"{_called(given)} is not a model. Pass a flax.linen.Module or a flax.nnx.Module.",
    )
    return checked_hashable(given, model)


def as_linen(model: Any) -> Any:
    """A model in the form that the loop takes. Anything else is returned as it is."""
    if is_nnx_module(model):
        return NNXModel.of(model)
    if not isinstance(model, nn.Module):
        return model
    require(model.scope is None, "The model is bound to variables. Pass model.unbind()[0].")
    fields = settings.fields_of(model).items()
    lists: dict[str, Any] = {
        name: tuple(value) for name, value in fields if isinstance(value, list)
    }
    return model.clone(**lists) if lists else model


def find_optimizer(given: Any) -> Optimizer | OptaxOptimizer:
    found = import_attribute(given) if isinstance(given, str) and is_users_own(given) else given
    if isinstance(found, Optimizer | OptaxOptimizer):
        return found
    require(
        not isinstance(found, type) and all(hasattr(found, name) for name in ("init", "update")),
        f"{_called(given)} is not an optimiser. Pass an Optax one, such as optax.adamw(1e-3), or "
        "its file.py:name; or change the recipe's with `overrides=['optimizer.kind=adam']`.",
    )
    is_wrapper = isinstance(found, optax.MultiSteps)
    return OptaxOptimizer(
        digest_of(found), found.gradient_transformation() if is_wrapper else found
    )


def find_measurement(given: str | Measurement) -> Measurement:
    measurement = import_attribute(given) if isinstance(given, str) else given
    try:
        inspect.signature(measurement).bind("key", "classifier", "batch", "epsilon")
    except (TypeError, ValueError):
        raise UserError(
            f"{_called(given)} is not a measurement: a function of (key, classifier, batch, "
            "epsilon) that returns a dict of scalars."
        ) from None
    return measurement


def checked_hashable(given: Any, part: Any) -> Any:
    require(
        settings.is_hashable(part),
        f"{_called(given)} can change: use @dataclass(frozen=True), and tuples in place of "
        "lists, dicts and arrays.",
    )
    return part
