"""The user's own measurements, checked before training and run beside the monitor's."""

import inspect
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from co_jax.data.batches import Examples
from co_jax.errors import require
from co_jax.metrics import OF_THE_STEP, is_reserved
from co_jax.network import products_in
from co_jax.ops.keys import key_for
from co_jax.types import Array, Classifier, Measurement, Statistics

SAMPLE = 128  # of the monitored images
MOST_MEMBERS = 512  # of a vector or a group


def measure_own(
    measurements: Sequence[Measurement],
    size: int,
    taken: Iterable[str],
    norm: str,
    classifier: Classifier,
    examples: Examples,
    seed: Array,
    epsilon: Array,
) -> Statistics:
    """`taken` are the names of the method's own scalars. Tracing this checks every result."""
    batch, key = examples.batch(jnp.arange(size)), key_for(seed, 0, "own measurements")
    found: Statistics = OrderedDict()  # JAX would sort a dict, and put [10] before [2]
    for measurement in measurements:
        is_told = norm != "linf" and "norm" in inspect.signature(measurement).parameters
        with products_in("float32"):
            values = measurement(
                key, classifier, batch, epsilon, **({"norm": norm} if is_told else {})
            )
        title = getattr(measurement, "__name__", "yours")
        for name, value in _scalars(title, values):
            require(
                name not in {*taken, *OF_THE_STEP} and name not in found and not is_reserved(name),
                f"The measurement {title} returns {name!r}, a name that is taken. Choose another.",
            )
            found[name] = jnp.float32(value)
    return found


def _scalars(title: str, values: object) -> Iterator[tuple[str, Any]]:
    """A vector or a group becomes `name[member]` for each member, so that rows stay flat."""
    require(
        isinstance(values, Mapping) and values and all(isinstance(name, str) for name in values),
        f"The measurement {title} must return a dict of scalars, such as {{'name': value}}.",
    )
    assert isinstance(values, Mapping)
    for name, value in values.items():
        is_vector = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
        members = {name: value}
        if is_vector or isinstance(value, Mapping):
            require(
                0 < len(value) <= MOST_MEMBERS,
                f"The measurement {title} returns {len(value):,} values as {name!r}. "
                f"Return from 1 to {MOST_MEMBERS}.",
            )
            pairs = enumerate(value) if is_vector else value.items()
            members = {f"{name}[{member}]": each for member, each in pairs}
        for full_name, each in members.items():
            require(
                isinstance(each, int | float | jax.Array | jnp.generic) and jnp.ndim(each) == 0,
                f"The measurement {title} returns {name!r}, which is not a scalar, a vector or a "
                "dict of scalars. Take its mean.",
            )
            yield full_name, each
