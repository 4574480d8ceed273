"""Frozen layers and rates by layer. A pattern names parameters, or any layer that holds them."""

import contextlib
import math
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import flax.linen as nn
import jax
import optax

from co_jax.errors import UserError, require
from co_jax.models.layers import BatchNorm
from co_jax.models.nnx_model import NNXModel
from co_jax.radii import parse_number
from co_jax.types import PyTree


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _matches(pattern: str, name: str) -> bool:
    pattern, name = (text.replace(".", "/") for text in (pattern, name))  # NNX's have dots
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*")


def _is_frozen(frozen: Sequence[str], name: str) -> bool:
    """The last pattern that matches decides, and one that begins with ! thaws."""
    matching = [each for each in frozen if _matches(each.removeprefix("!"), name)]
    return bool(matching) and not matching[-1].startswith("!")


def where_frozen(frozen: Sequence[str], held: PyTree, moved: PyTree) -> PyTree:
    """From two trees of parameters. The choice is made as the step is traced."""
    return jax.tree.map_with_path(
        lambda path, old, new: old if _is_frozen(frozen, _name(path)) else new, held, moved
    )


def still_batch_norm(frozen: Sequence[str]) -> contextlib.AbstractContextManager[None]:
    """In it, a batch norm with a frozen scale and bias uses its running statistics."""

    def is_still(path: Sequence[Any]) -> bool:
        return all(_is_frozen(frozen, "/".join(map(str, [*path, n]))) for n in ("scale", "bias"))

    def intercept(call: Callable[..., Any], arguments: Any, named: Any, context: Any) -> Any:
        layer = context.module
        if context.method_name != "__call__":
            return call(*arguments, **named)
        if isinstance(layer, NNXModel):
            return call(*arguments, **named, is_still=is_still)
        if isinstance(layer, BatchNorm) and is_still(layer.path):
            return call(arguments[0], train=False)
        if isinstance(layer, nn.BatchNorm) and is_still(layer.path):
            # Its mode may be a field or an argument, but not both. This copy is the pass's own.
            object.__setattr__(layer, "use_running_average", None)
            return call(*arguments[:1], **named | {"use_running_average": True})
        return call(*arguments, **named)

    return nn.intercept_methods(intercept) if frozen else contextlib.nullcontext()


def read_rates(rates: Sequence[str]) -> list[tuple[str, float]]:
    found = []
    for pattern, _, text in (each.rpartition(":") for each in rates):
        with contextlib.suppress(ValueError):
            if pattern and 0 < parse_number(text) < math.inf:
                found.append((pattern, parse_number(text)))
                continue
        raise UserError(
            f"Cannot read optimizer.rates={','.join(rates)}. Write each as PATTERN:FACTOR, with a "
            "factor above 0, such as head:10."
        )
    return found


def with_rates(rates: Sequence[str], rule: optax.GradientTransformation) -> Any:
    """Each update times the factor of the last pattern that matches. The state is the rule's."""
    rule, factors = optax.with_extra_args_support(rule), read_rates(rates)[::-1]

    def scaled(path: tuple[Any, ...], step: Any) -> Any:
        return next((f * step for pattern, f in factors if _matches(pattern, _name(path))), step)

    def update(gradients: PyTree, state: PyTree, params: PyTree = None, **extra: Any) -> PyTree:
        updates, state = rule.update(gradients, state, params, **extra)
        return jax.tree.map_with_path(scaled, updates), state

    return optax.GradientTransformationExtraArgs(rule.init, update)


def check_patterns(frozen: Sequence[str], rates: Sequence[str], params: PyTree) -> None:
    names = [_name(path).replace(".", "/") for path, _ in jax.tree.leaves_with_path(params)]
    layers = ", ".join(dict.fromkeys(name.partition("/")[0] for name in names))
    for pattern in [*(each.removeprefix("!") for each in frozen), *dict(read_rates(rates))]:
        require(
            any(_matches(pattern, name) for name in names),
            f"The optimizer's pattern {pattern!r} matches no parameter. Their paths are like "
            f"{names[-1] if names else ''}, in the layers {layers}.",
        )
    count = sum(_is_frozen(frozen, name) for name in names)
    require(
        not frozen or 0 < count < len(names),
        f"optimizer.frozen={','.join(frozen)} freezes {'everything' if count else 'nothing'}. "
        f"Name some of {layers}; or all but one, as '*,!NAME'.",
    )
