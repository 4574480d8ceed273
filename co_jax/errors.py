"""The one error that commands show as a line of text rather than as a traceback."""

import importlib
from collections.abc import Iterable, Mapping
from types import ModuleType

# By the folder that holds this process's copy of a bucket, how the bucket's addresses begin.
ADDRESSES: dict[str, str] = {}


def with_addresses(text: str) -> str:
    """With each path of such a copy replaced by the address that the user knows."""
    for folder, prefix in [*ADDRESSES.items()]:
        text = text.replace(f"{folder}/", prefix)
    return text


class UserError(ValueError):
    """Something the user can mend. The message names the cause and the cure, on one line."""

    def __str__(self) -> str:
        return with_addresses(super().__str__())


def unknown(kind: str, name: object, choices: Iterable[str]) -> UserError:
    return UserError(f"Unknown {kind} {name!r}. Choose from: {', '.join(choices)}.")


def choose[T](kind: str, name: str, choices: Mapping[str, T]) -> T:
    if name not in choices:
        raise unknown(kind, name, choices)
    return choices[name]


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_positive(owner: object, *fields: str) -> None:
    for field in fields:
        value = getattr(owner, field)
        require(value is None or value > 0, f"{field} must be above 0, not {value}.")


def require_fraction(owner: object, *fields: str) -> None:
    for field in fields:
        value = getattr(owner, field)
        require(value is None or 0 <= value <= 1, f"{field} must be from 0 to 1, not {value}.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a package that only the named extra of co_jax installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs {error.name}. In co_jax's checkout, run: pip install '.[{extra}]'"
        ) from None
