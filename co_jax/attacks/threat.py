"""Carries an attack, or a whole method, over to another norm."""

import dataclasses
from typing import Any

from co_jax import settings
from co_jax.errors import choose, require
from co_jax.norms import NORMS


def in_norm[T](part: T, norm: str) -> T:
    """The attack or method with every part of it in this norm.

    A class has an L2 form if it says `norms = ("linf", "l2")` itself. A subclass does not inherit
    that, as it may take a sign where its parent did not. Its `threat_norm` field, if any, is set.

    Args:
        part: An attack or a method.
        norm: `linf` or `l2`.
    """
    title = choose("norm", norm, NORMS).title
    if not (settings.is_node(part) or callable(part)):
        return part
    require(
        norm in vars(type(part)).get("norms", ("linf",)),
        f"{getattr(part, '__name__', type(part).__name__)} has no {title} form. Those that do are "
        "FGSM's family and PGD; docs/methods.md lists them, and says how to give yours one.",
    )
    if not settings.is_node(part):
        return part
    node: Any = part
    fields = settings.children(node).items()
    changes = {name: new for name, old in fields if (new := in_norm(old, norm)) is not old}
    if "norms" in vars(type(node)) and getattr(node, "threat_norm", norm) != norm:
        changes["threat_norm"] = norm
    return dataclasses.replace(node, **changes) if changes else part
