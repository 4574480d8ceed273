"""The user's own measurements, checked before training and run beside the monitor's."""

import inspect
from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp

from co_jax.data.batches import Examples
from co_jax.errors import require
from co_jax.metrics import OF_THE_STEP, is_reserved
from co_jax.network import products_in
from co_jax.ops.keys import key_for
from co_jax.types import Array, Classifier, Measurement, Statistics

SAMPLE = 128  # of the monitored images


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
    found: Statistics = {}
    for measurement in measurements:
        is_told = norm != "linf" and "norm" in inspect.signature(measurement).parameters
        with products_in("float32"):
            values = measurement(
                key, classifier, batch, epsilon, **({"norm": norm} if is_told else {})
            )
        _check(getattr(measurement, "__name__", "yours"), values, {*taken, *found, *OF_THE_STEP})
        found |= {name: jnp.float32(value) for name, value in values.items()}
    return found


def _check(title: str, values: object, taken: set[str]) -> None:
    require(
        isinstance(values, Mapping) and values,
        f"The measurement {title} must return a dict of scalars, such as {{'name': value}}.",
    )
    assert isinstance(values, Mapping)
    for name, value in values.items():
        require(
            isinstance(name, str) and name not in taken and not is_reserved(name),
            f"The measurement {title} returns {name!r}, a name that is taken. Choose another.",
        )
        require(
            isinstance(value, int | float | jax.Array | jnp.generic) and jnp.ndim(value) == 0,
            f"The measurement {title} returns {name!r}, which is not a scalar. Take its mean.",
        )
