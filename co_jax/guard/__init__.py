"""Training that does not collapse: the rule, its audits, and what a run logs of them."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from co_jax.guard.rule import Guard

__all__ = ["Guard"]


def __getattr__(name: str) -> object:
    # The rule imports JAX, which reading a run's log does without.
    if name == "Guard":
        return importlib.import_module("co_jax.guard.rule").Guard
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
