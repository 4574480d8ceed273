"""Attacks that keep another attack's direction and change its length."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from co_jax.errors import require_positive
from co_jax.norms import ALL_NORMS
from co_jax.ops.images import direction, keep_in_range, per_image
from co_jax.ops.losses import is_correct
from co_jax.types import Array, Attack, Batch, Classifier, Perturbation, Scalar


@dataclass(frozen=True)
class Magnified:
    """δ scaled to ε√d, the L2 length of a corner of the ball (Kang and Moosavi-Dezfooli 2021)."""

    inner: Attack

    def __call__(
        self, key: Array, classifier: Classifier, batch: Batch, epsilon: Scalar
    ) -> Perturbation:
        found = self.inner(key, classifier, batch, epsilon)
        corner_length = epsilon * math.sqrt(batch.images[0].size)
        delta = corner_length * direction(found.delta)
        return found._replace(delta=keep_in_range(delta, batch.images))


@dataclass(frozen=True)
class Shortened:
    """(k / c) δ for the least k that fools the classifier, or δ if none does (Kim et al. 2021).

    As in the authors' code, k = 0 is judged at the noisy start.
    """

    inner: Attack
    checks: int = 3

    norms = ALL_NORMS

    def __post_init__(self) -> None:
        require_positive(self, "checks")

    def __call__(
        self, key: Array, classifier: Classifier, batch: Batch, epsilon: Scalar
    ) -> Perturbation:
        found = self.inner(key, classifier, batch, epsilon)
        shares = jnp.arange(1, self.checks) / self.checks
        on_the_way = jax.lax.map(lambda k: classifier(batch.images + k * found.delta), shares)
        right = is_correct(jnp.concatenate([found.logits[None], on_the_way]), batch.labels)
        first_wrong = jnp.sum(jnp.cumprod(right, axis=0), axis=0)
        share = per_image(first_wrong / self.checks, found.delta)
        return found._replace(delta=share * found.delta)
