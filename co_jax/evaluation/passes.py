"""One pass of the model. It compiles apart from the searches, and so once for all of them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from co_jax._core.hardware import Precision
from co_jax._core.images import is_nonzero, rows
from co_jax._core.losses import input_gradient, is_correct, margin
from co_jax.evaluation.searches.search import objective_values
from co_jax.network import in_precision, products_in
from co_jax.types import Array, Classifier

ROUNDING = float(np.finfo(np.float32).eps)  # of adding a perturbation to a pixel


class Trials(NamedTuple):
    """A batch whose every row is one restart on one image."""

    images: Array
    labels: Array
    targets: Array
    indices: Array
    restarts: Array


class Verdicts(NamedTuple):
    """What a pass says of each point tried."""

    wrong: Array
    margin: Array
    allowed: Array
    nan_logits: Array
    nan_gradient: Array
    zero_gradient: Array


class Probe(NamedTuple):
    logits: Array
    values: Array
    gradient: Array | None
    verdicts: Verdicts


@functools.partial(jax.jit, static_argnames=("uses_gradient", "precision"))
def probe(
    classifier: Classifier,
    points: Array,
    trials: Trials,
    objective: Array,
    epsilon: Array,
    uses_gradient: bool,
    precision: Precision,
) -> Probe:
    """One pass of the model, with a check of the points that owes nothing to the attacks."""

    def values(logits: Array) -> Array:
        return objective_values(objective, logits, trials.labels, trials.targets)

    def logits_of(images: Array) -> Array:
        return in_precision(classifier, precision)(images).astype(jnp.float32)

    gradient = None
    nan_gradient = zero_gradient = jnp.zeros(len(points), bool)
    with products_in(precision):
        if uses_gradient:
            logits, gradient = input_gradient(logits_of, points, values)
            nan_gradient = jnp.any(rows(jnp.isnan(gradient)), axis=1)
            zero_gradient = ~is_nonzero(gradient)
            gradient = jnp.nan_to_num(gradient)
        else:
            logits = logits_of(points)
    near = jnp.abs(points - trials.images) <= epsilon + ROUNDING
    verdicts = Verdicts(
        wrong=~is_correct(logits, trials.labels),
        margin=margin(logits, trials.labels),
        allowed=jnp.all(rows(near & (points >= 0) & (points <= 1)), axis=1),
        nan_logits=jnp.any(jnp.isnan(logits), axis=1),
        nan_gradient=nan_gradient,
        zero_gradient=zero_gradient,
    )
    return Probe(logits, values(logits), gradient, verdicts)
