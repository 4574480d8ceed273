"""The logits along many rays from the same images, through one copy of the network."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from co_jax.attacks.search import margin
from co_jax.hardware import Precision
from co_jax.images import per_image
from co_jax.network import in_precision, products_in
from co_jax.types import Array, Batch, Classifier

CLOSE_CALLS = 1 / 8  # of the points of a fast pass, those nearest a boundary are taken again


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

    def classify(chosen: Array, precision: Precision) -> Array:
        def one_pass(part: Array) -> Array:
            image, row, fraction = (jnp.asarray(each)[part] for each in (images, rows, fractions))
            points = batch.images[image] + per_image(fraction, deltas) * deltas[row]
            with products_in(precision):
                return in_precision(classifier, precision)(points)

        passes = math.ceil(len(chosen) / width)
        parts = jnp.resize(chosen, (passes, math.ceil(len(chosen) / passes)))
        return jax.lax.collapse(jax.lax.map(one_pass, parts), 0, 2)[: len(chosen)]

    logits = classify(jnp.arange(len(table)), precision)
    if precision != "float32":
        distance = jnp.nan_to_num(jnp.abs(margin(logits, batch.labels[images])))
        count = int(is_exact.sum()) + math.ceil(CLOSE_CALLS * np.sum(~is_exact))
        close = jnp.argsort(jnp.where(is_exact, -1.0, distance))[:count]
        logits = logits.at[close].set(classify(close, "float32"))
    parts = jnp.split(logits, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    return [part.reshape(*shape, -1) for part, shape in zip(parts, shapes, strict=True)]
