"""One pass of the model. It compiles apart from the searches, and so once for all of them."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from co_jax.devices import kernels
from co_jax.evaluation.external_models import ExternalModel
from co_jax.evaluation.searches.search import Radius, objective_values
from co_jax.hardware import Precision
from co_jax.network import in_precision, products_in
from co_jax.norms import NORMS, ROUNDING
from co_jax.ops.images import is_nonzero, rows
from co_jax.ops.losses import input_gradient, is_correct, margin
from co_jax.types import Array, Classifier

# For the programs that sum floats: a seed then gives one result on a GPU too.
REPEATABLE = kernels(deterministic=True)
WIDTH_STEP = 8  # so that an external model meets few shapes, and no batch of one that it squeezes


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
    in_range: Array
    allowed: Array  # in the ball too
    nan_logits: Array
    nan_gradient: Array
    zero_gradient: Array


class Probe(NamedTuple):
    logits: Array
    values: Array
    gradient: Array | None
    verdicts: Verdicts


def probe(
    classifier: Classifier | ExternalModel,
    points: Array,
    trials: Trials,
    objective: ArrayLike,
    radius: Radius,
    uses_gradient: bool,
    precision: Precision,
    live: Array | None = None,
) -> Probe:
    """One pass of the model, with a check of the points that owes nothing to the attacks.

    What it says of a row that is not `live` means nothing.
    """
    if not isinstance(classifier, ExternalModel):
        return _traced_probe(
            classifier, points, trials, objective, radius, uses_gradient, precision
        )
    shown = _rows_to_show(classifier, live)

    def spread(found: np.ndarray) -> np.ndarray:
        if len(found) == len(points):
            return found
        every = np.zeros((len(points), *found.shape[1:]), found.dtype)
        every[shown] = found
        return every

    images, gradient = np.asarray(points)[shown], None
    if uses_gradient:
        logits, pull_back = classifier.linearised(images, precision)
        at_logits = np.asarray(_at_logits(spread(logits), trials, objective))
        gradient = spread(pull_back(at_logits[shown]))
    else:
        logits = classifier.logits(images, precision)
    return _assessed(spread(logits), gradient, points, trials, objective, radius)


def _rows_to_show(model: ExternalModel, live: Array | None) -> slice | np.ndarray:
    """On the host, a narrower batch costs no compilation. A GPU would tune for each width."""
    if live is None or model.on_accelerator:
        return slice(None)
    is_live = np.asarray(live)
    count = WIDTH_STEP * max(math.ceil(is_live.sum() / WIDTH_STEP), 1)
    return slice(None) if count >= len(is_live) else np.argsort(~is_live, kind="stable")[:count]


@functools.partial(
    jax.jit, compiler_options=REPEATABLE, static_argnames=("uses_gradient", "precision")
)
def _traced_probe(
    classifier: Classifier,
    points: Array,
    trials: Trials,
    objective: Array,
    radius: Radius,
    uses_gradient: bool,
    precision: Precision,
) -> Probe:
    def logits_of(images: Array) -> Array:
        return in_precision(classifier, precision)(images).astype(jnp.float32)

    with products_in(precision):
        if uses_gradient:
            values = functools.partial(_values, trials, objective)
            logits, gradient = input_gradient(logits_of, points, values)
        else:
            logits, gradient = logits_of(points), None
    return _assessed(logits, gradient, points, trials, objective, radius)


def _values(trials: Trials, objective: Array, logits: Array) -> Array:
    return objective_values(objective, logits, trials.labels, trials.targets)


@jax.jit
def _at_logits(logits: Array, trials: Trials, objective: Array) -> Array:
    return jax.grad(lambda each: jnp.sum(_values(trials, objective, each)))(logits)


@functools.partial(jax.jit, inline=True)
def _assessed(
    logits: Array,
    gradient: Array | None,
    points: Array,
    trials: Trials,
    objective: Array,
    radius: Radius,
) -> Probe:
    nan_gradient = zero_gradient = jnp.zeros(len(points), bool)
    if gradient is not None:
        nan_gradient = jnp.any(rows(jnp.isnan(gradient)), axis=1)
        zero_gradient = ~is_nonzero(gradient)
        gradient = jnp.nan_to_num(gradient)
    in_range = jnp.all(rows((points >= 0) & (points <= 1)), axis=1)
    near = NORMS[radius.norm].holds(points - trials.images, radius.epsilon + ROUNDING)
    verdicts = Verdicts(
        wrong=~is_correct(logits, trials.labels),
        margin=margin(logits, trials.labels),
        in_range=in_range,
        allowed=in_range & near,
        nan_logits=jnp.any(jnp.isnan(logits), axis=1),
        nan_gradient=nan_gradient,
        zero_gradient=zero_gradient,
    )
    return Probe(logits, _values(trials, objective, logits), gradient, verdicts)
