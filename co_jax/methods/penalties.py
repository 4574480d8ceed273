"""Terms added to the loss. Each goes with any attack."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from co_jax.attacks import Start
from co_jax.errors import require_fraction
from co_jax.ops.images import cosine, is_nonzero, masked_mean, per_image
from co_jax.ops.losses import cross_entropy, logit_shift, loss_gradient
from co_jax.types import Array, Batch, Classifier, Perturbation, Scalar

# One number for every radius, or the published pair: at 8/255 and at 16/255.
Weight: TypeAlias = float | tuple[float, float]


def weight_at(weight: Weight, epsilon: Scalar) -> Scalar:
    """Geometric between the two radii, as GradAlign's formula is, and the nearest outside them."""
    if not isinstance(weight, tuple):
        return weight
    share = jnp.clip(epsilon * 255 / 8 - 1, 0, 1)
    return weight[0] ** (1 - share) * weight[1] ** share


class Stateless:
    """A base for penalties that remember nothing between batches: define `value`."""

    def init(self) -> None:
        return None

    def value(
        self,
        key: Array,
        classifier: Classifier,
        batch: Batch,
        found: Perturbation,
        logits: Array,
        epsilon: Scalar,
    ) -> Array:
        raise NotImplementedError

    def __call__(
        self,
        key: Array,
        state: None,
        classifier: Classifier,
        batch: Batch,
        found: Perturbation,
        logits: Array,
        epsilon: Scalar,
    ) -> tuple[Array, None]:
        return self.value(key, classifier, batch, found, logits, epsilon), None


@dataclass(frozen=True)
class GradAlign(Stateless):
    """λ (1 - cos(g(x), g(x + e))), with g(x) held fixed (Andriushchenko and Flammarion 2020)."""

    weight: Weight = (0.2, 2.0)
    noise: float = 1.0
    reuse_gradient: bool = False  # take g(x) from the attack; right when that starts at x

    def value(
        self,
        key: Array,
        classifier: Classifier,
        batch: Batch,
        found: Perturbation,
        logits: Array,
        epsilon: Scalar,
    ) -> Array:
        here = found.gradient
        if not self.reuse_gradient:
            here = jax.lax.stop_gradient(loss_gradient(classifier, batch.images, batch.labels)[1])
        noise = Start(radius=self.noise, clip=False)(key, batch.images, epsilon)
        _, nearby = loss_gradient(classifier, batch.images + noise, batch.labels)
        defined = is_nonzero(here) & is_nonzero(nearby)
        return weight_at(self.weight, epsilon) * masked_mean(1 - cosine(here, nearby), defined)


def linearity_error(key: Array, classifier: Classifier, batch: Batch, radius: Scalar) -> Array:
    """The mean of (l(c) - (1 - t) l(a) - t l(b))², for random a and b, and c between them."""
    a_key, b_key, t_key = jax.random.split(key, 3)
    noise = Start(clip=False)
    a = batch.images + noise(a_key, batch.images, radius)
    b = batch.images + noise(b_key, batch.images, radius)
    t = jax.random.uniform(t_key, (len(a),), a.dtype)
    c = a + per_image(t, a) * (b - a)
    # Interleaved, so that an image's three points stay on its device.
    points = jnp.stack([a, b, c], axis=1).reshape(-1, *a.shape[1:])
    losses = cross_entropy(classifier(points), jnp.repeat(batch.labels, 3, axis=0))
    at_a, at_b, at_c = losses.reshape(-1, 3).T
    return jnp.mean((at_c - (1 - t) * at_a - t * at_b) ** 2)


@dataclass(frozen=True)
class Elle(Stateless):
    """λ times the loss's departure from linearity in the ball (Abad Rocamora et al. 2024)."""

    weight: Weight = (1000.0, 5000.0)
    noise: float = 1.0

    def value(
        self,
        key: Array,
        classifier: Classifier,
        batch: Batch,
        found: Perturbation,
        logits: Array,
        epsilon: Scalar,
    ) -> Array:
        error = linearity_error(key, classifier, batch, self.noise * epsilon)
        return weight_at(self.weight, epsilon) * error


class ErrorHistory(NamedTuple):
    """The current λ, and Welford's running moments of all earlier errors."""

    weight: Array
    seen: Array
    mean: Array
    squared_deviations: Array


@dataclass(frozen=True)
class AdaptiveElle:
    """ELLE-A: λ jumps to its largest after an unusual error, and otherwise decays."""

    weight: Weight = 4000.0
    decay: float = 0.99
    deviations: float = 2.0
    noise: float = 1.0

    def __post_init__(self) -> None:
        require_fraction(self, "decay")

    def init(self) -> ErrorHistory:
        return ErrorHistory(*jnp.zeros(4))

    def __call__(
        self,
        key: Array,
        state: ErrorHistory,
        classifier: Classifier,
        batch: Batch,
        found: Perturbation,
        logits: Array,
        epsilon: Scalar,
    ) -> tuple[Array, ErrorHistory]:
        error = linearity_error(key, classifier, batch, self.noise * epsilon)
        return state.weight * error, self.record(state, error, epsilon)

    def record(self, state: ErrorHistory, error: Array, epsilon: Scalar) -> ErrorHistory:
        deviation = jnp.sqrt(state.squared_deviations / jnp.maximum(state.seen, 1))
        unusual = (state.seen >= 3) & (error > state.mean + self.deviations * deviation)
        weight = jnp.where(unusual, weight_at(self.weight, epsilon), self.decay * state.weight)
        mean = state.mean + (error - state.mean) / (state.seen + 1)
        squared_deviations = state.squared_deviations + (error - state.mean) * (error - mean)
        return ErrorHistory(weight, state.seen + 1, mean, squared_deviations)


@dataclass(frozen=True)
class Aaer(Stateless):
    """Penalises abnormal examples, whose loss the attack lowered (Lin, Yu and Liu 2023).

    As in the authors' code, the term of `loss_weight` has a value but no gradient.
    """

    weight: Weight = 1.0
    loss_weight: Weight = (2.5, 7.0)
    logit_weight: Weight = (1.5, 3.25)

    def value(
        self,
        key: Array,
        classifier: Classifier,
        batch: Batch,
        found: Perturbation,
        logits: Array,
        epsilon: Scalar,
    ) -> Array:
        fall = cross_entropy(found.logits, batch.labels) - cross_entropy(logits, batch.labels)
        abnormal = fall > 0
        shift = jnp.sum(logit_shift(logits, found.logits) ** 2, axis=-1)
        normal_shift = jax.lax.stop_gradient(masked_mean(shift, ~abnormal))
        excess_shift = jax.nn.relu(masked_mean(shift, abnormal) - normal_shift)
        mean_fall = jax.lax.stop_gradient(masked_mean(fall, abnormal))
        total = (
            weight_at(self.loss_weight, epsilon) * mean_fall
            + weight_at(self.logit_weight, epsilon) * excess_shift
        )
        share = jnp.where(jnp.all(abnormal), 0.0, jnp.mean(abnormal))
        return weight_at(self.weight, epsilon) * share * total
