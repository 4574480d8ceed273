"""What the user's code computes now, as a digest of its trace.

A trace shows what source does not: globals, the environment, files and other libraries' settings.
JAX keeps compiled code by the function, whatever those become, so a changed trace drops it.
"""

import functools
import hashlib
import importlib.metadata
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from co_jax import hardware
from co_jax.types import Array, Classifier, PyTree, as_pytree

LIBRARIES = ("jax", "flax", "optax")
_AFRESH = jax.make_user_context(None)  # under a new value, JAX traces inner functions again too
_NUMBERS = itertools.count()
_LATEST: dict[object, str] = {}


def trace_digest(function: Callable[..., Any], *arguments: PyTree) -> str:
    """Of its operations and constants. Only the shapes of the arguments count."""
    shapes = jax.tree.map(_shape_of, arguments)
    with _AFRESH(next(_NUMBERS)), jax.default_matmul_precision("highest"):
        traced = jax.make_jaxpr(function)(*shapes)
    total = hashlib.sha256(re.sub(r"0x[0-9a-f]+", "", str(traced)).encode())
    for constant in _constants(traced):
        is_key = jax.dtypes.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
        total.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    return total.hexdigest()[:16]


def _shape_of(leaf: Any) -> jax.ShapeDtypeStruct:
    """Without its devices."""
    kind = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype)


def _constants(jaxpr: Any) -> Iterator[Any]:
    yield from getattr(jaxpr, "consts", ())
    for equation in jaxpr.eqns:
        yield from (each.val for each in equation.invars if isinstance(each, Literal))
        for setting in equation.params.values():
            for inner in setting if isinstance(setting, tuple) else [setting]:
                yield from _constants(inner) if hasattr(inner, "eqns") else ()


def retrace(subject: object, function: Callable[..., Any], *arguments: PyTree) -> str:
    """The function's digest. If `subject` had another before, nothing compiled is used again."""
    digest = trace_digest(function, *arguments)
    if _LATEST.setdefault(subject, digest) != digest:
        jax.clear_caches()
        _LATEST[subject] = digest
    return digest


def retrace_classifier(classifier: Classifier, image_shape: tuple[int, ...], batch: int = 2) -> str:
    """With its gradient, which may have a rule of its own, unless it has none."""

    def logits(model: Classifier, images: Array) -> Array:
        return model(images)

    def with_gradient(model: Classifier, images: Array) -> tuple[Array, Array]:
        return jax.value_and_grad(lambda x: jnp.float32(model(x)).sum())(images)

    model, images = as_pytree(classifier), jax.ShapeDtypeStruct((batch, *image_shape), jnp.float32)
    subject = jax.tree.structure(model), images.shape
    try:
        return retrace(subject, with_gradient, model, images)
    except (NotImplementedError, TypeError, ValueError):
        return retrace(subject, logits, model, images)


def tracer_digest() -> str:
    """Of all that shapes a trace beside the user's code. Traces compare only under the same."""
    return f"{_libraries()}-{'accelerator' if hardware.is_accelerator() else 'cpu'}"


@functools.cache
def _libraries() -> str:
    total = hashlib.sha256(repr([*map(importlib.metadata.version, LIBRARIES)]).encode())
    for file in sorted(Path(__file__).parent.rglob("*.py")):  # a checkout keeps its version
        total.update(file.read_bytes())
    return total.hexdigest()[:16]
