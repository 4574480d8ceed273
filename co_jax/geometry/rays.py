"""The logits along many rays from the same images, through one copy of the network."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from co_jax.hardware import Precision
from co_jax.network import in_precision, products_in
from co_jax.ops.images import per_image
from co_jax.ops.losses import margin
from co_jax.types import Array, Batch, Classifier

SAFETY = 1.5  # times the largest error seen in a fast margin, for those that were not retaken


class Ray(NamedTuple):
    delta: Array  # for the first so many images
    fractions: Sequence[float]
    is_exact: bool = False  # whether the logits matter, and not only the class


def logits_along(
    rays: Sequence[Ray], classifier: Classifier, batch: Batch, width: int, precision: Precision
) -> list[Array]:
    """For each ray, the logits at x + kδ: [fraction, image, class]. `width` points make a pass."""
    shapes = [(len(ray.fractions), len(ray.delta)) for ray in rays]
    firsts = np.cumsum([0, *(count for _, count in shapes)])
    table = [
        (image, first + image, fraction, ray.is_exact)
        for ray, first in zip(rays, firsts, strict=False)
        for fraction in ray.fractions
        for image in range(len(ray.delta))
    ]
    images, rows, fractions, is_exact = map(np.array, zip(*table, strict=True))
    deltas = jnp.concatenate([ray.delta for ray in rays])

    def classify(precision: Precision, chosen: Array) -> Array:
        image, row, fraction = (jnp.asarray(each)[chosen] for each in (images, rows, fractions))
        points = batch.images[image] + per_image(fraction, deltas) * deltas[row]
        with products_in(precision):
            return in_precision(classifier, precision)(points)

    passes = _in_passes(jnp.arange(len(table)), width)
    logits = jax.lax.map(functools.partial(classify, precision), passes)
    logits = jax.lax.collapse(logits, 0, 2)[: len(table)]
    if precision != "float32":
        exact = functools.partial(classify, "float32")
        logits = _close_calls_retaken(logits, batch.labels[images], is_exact, exact, width // 2)
    parts = jnp.split(logits, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    return [part.reshape(*shape, -1) for part, shape in zip(parts, shapes, strict=True)]


def _in_passes(points: Array, width: int) -> Array:
    passes = math.ceil(len(points) / width)
    return jnp.resize(points, (passes, math.ceil(len(points) / passes)))


def _close_calls_retaken(
    fast: Array, labels: Array, is_exact: np.ndarray, exact: Callable[[Array], Array], width: int
) -> Array:
    """Takes points again, the nearest to a boundary first, until rounding cannot reach the rest."""
    margins = margin(fast, labels)
    distances = jnp.where(is_exact, -1.0, jnp.nan_to_num(jnp.abs(margins)))
    passes = _in_passes(jnp.argsort(distances), width)
    least = math.ceil(is_exact.sum() / passes.shape[1]) + 2  # to see how large errors are

    def is_in_doubt(carry: tuple[Array, Array, Array]) -> Array:
        done, _, error = carry
        is_near = distances[passes[done, 0]] <= SAFETY * error
        return (done < len(passes)) & ((done < least) | is_near)

    def retake(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        done, logits, error = carry
        chosen = passes[done]
        again = exact(chosen)
        errors = jnp.abs(margin(again, labels[chosen]) - margins[chosen])
        error = jnp.maximum(error, jnp.max(jnp.nan_to_num(errors, nan=jnp.inf)))
        return done + 1, logits.at[chosen].set(again), error

    return jax.lax.while_loop(is_in_doubt, retake, (jnp.int32(0), fast, jnp.float32(0)))[1]
