"""Methods that train on clean images, and penalise how far an attack moves the network's output."""

from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp

from co_jax.attacks import NO_NOISE, PGD, SignStep, Start
from co_jax.errors import require_fraction, require_positive
from co_jax.learner import Learner
from co_jax.methods.adversarial import size_statistics
from co_jax.methods.penalties import Weight, weight_at
from co_jax.ops.keys import derive
from co_jax.ops.losses import cross_entropy, divergence, input_gradient
from co_jax.types import Array, Batch, Classifier, Scalar, Statistics, Task

HALF_CORNER_STEP = SignStep(Start("corner", radius=0.5))


class Distance(Protocol):
    """The batch's mean, already weighted."""

    def __call__(self, clean_logits: Array, logits: Array) -> Array: ...


def nuclear_norm(logits: Array) -> Array:
    """The sum of the singular values, divided by the batch size."""
    return jnp.sum(jnp.linalg.svdvals(logits)) / len(logits)


def descend_when_clean(
    learner: Learner, batch: Batch, delta: Array, distance: Distance
) -> tuple[Learner, None, Statistics]:
    def penalty(classifier: Classifier, logits: Array) -> tuple[Array, None]:
        return distance(logits, classifier(batch.images + delta)), None

    learner, descent = learner.descend(batch.images, batch.labels, penalty)
    return learner, None, descent.statistics | size_statistics(delta)


def alternating_attack(
    key: Array, attack: SignStep, learner: Learner, batch: Batch, epsilon: Scalar, far: Distance
) -> Array:
    """One step up the loss, which on an epoch's odd batches includes the distance."""
    images, labels, _ = batch
    is_odd = learner.step % learner.steps_per_epoch % 2
    clean_logits = learner.classifier(images)

    def objective(logits: Array) -> Array:
        loss = cross_entropy(logits, labels, attack.label_smoothing)
        return loss + is_odd * far(clean_logits, logits)

    start = attack.start(derive(key, "attack"), images, epsilon)
    _, gradient = input_gradient(learner.classifier, images + start, objective)
    return attack.advance(start, jnp.sign(gradient), images, epsilon)


@dataclass(frozen=True)
class NuclearNorm:
    """NuAT: CE(f(x), y) + λ Nuc(f(x) - f(x + δ)) (Sriramanan et al. 2021)."""

    attack: SignStep = HALF_CORNER_STEP
    weight: Weight = 4.5
    ramp: float = 0.9  # the fraction of the run over which λ rises from 0

    def __post_init__(self) -> None:
        require_positive(self, "ramp")

    def init(self, task: Task) -> None:
        return None

    def step(
        self, key: Array, learner: Learner, state: None, batch: Batch, epsilon: Scalar
    ) -> tuple[Learner, None, Statistics]:
        weight = weight_at(self.weight, epsilon) * jnp.minimum(learner.progress / self.ramp, 1)

        def distance(clean_logits: Array, logits: Array) -> Array:
            is_masked = jnp.isneginf(clean_logits) | jnp.isneginf(logits)
            return weight * nuclear_norm(jnp.where(is_masked, 0, clean_logits - logits))

        delta = alternating_attack(key, self.attack, learner, batch, epsilon, distance)
        return descend_when_clean(learner, batch, delta, distance)


@dataclass(frozen=True)
class Gat:
    """CE(f(x), y) + λ ‖softmax f(x) - softmax f(x + δ)‖² (Sriramanan et al. 2020)."""

    attack: SignStep = HALF_CORNER_STEP
    weight: Weight = 10.0
    late_factor: float = 4.0  # multiplies λ from the fraction `late` of the run on
    late: float = 0.85

    def __post_init__(self) -> None:
        require_fraction(self, "late")

    def init(self, task: Task) -> None:
        return None

    def step(
        self, key: Array, learner: Learner, state: None, batch: Batch, epsilon: Scalar
    ) -> tuple[Learner, None, Statistics]:
        factor = jnp.where(learner.has_reached(self.late), self.late_factor, 1.0)

        def distance(clean_logits: Array, logits: Array) -> Array:
            gaps = jax.nn.softmax(clean_logits) - jax.nn.softmax(logits)
            return factor * weight_at(self.weight, epsilon) * jnp.mean(jnp.sum(gaps**2, axis=1))

        delta = alternating_attack(key, self.attack, learner, batch, epsilon, distance)
        return descend_when_clean(learner, batch, delta, distance)


@dataclass(frozen=True)
class Trades:
    """CE(f(x), y) + β KL(softmax f(x) ‖ softmax f(x + δ)) (Zhang et al. 2019).

    δ takes the steps of `attack` up the KL term, on running statistics.
    """

    attack: PGD = PGD(steps=10, step=7 / 31, start=NO_NOISE)
    weight: Weight = 6.0
    noise: float = 0.001  # Gaussian, in pixels: at δ = 0 the term has no gradient

    def init(self, task: Task) -> None:
        return None

    def step(
        self, key: Array, learner: Learner, state: None, batch: Batch, epsilon: Scalar
    ) -> tuple[Learner, None, Statistics]:
        images, one = batch.images, SignStep(step=self.attack.step)
        reference = learner.as_evaluated(images)

        def advance(delta: Array, _: None) -> tuple[Array, None]:
            gradient = input_gradient(
                learner.as_evaluated, images + delta, lambda logits: divergence(reference, logits)
            )[1]
            return one.advance(delta, jnp.sign(gradient), images, epsilon), None

        def distance(clean_logits: Array, logits: Array) -> Array:
            return weight_at(self.weight, epsilon) * jnp.mean(divergence(clean_logits, logits))

        start = self.attack.start(derive(key, "attack"), images, epsilon)
        start += self.noise * jax.random.normal(derive(key, "noise"), images.shape)
        delta, _ = jax.lax.scan(advance, start, length=self.attack.steps)
        return descend_when_clean(learner, batch, delta, distance)
