"""FGSM-MEP: each image's attack starts from its past ones (Jia et al. 2022)."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp

from co_jax._core.images import per_image
from co_jax._core.keys import derive
from co_jax._core.losses import cross_entropy, input_gradient
from co_jax._core.norms import NORMS
from co_jax.attacks import SignStep, Start
from co_jax.errors import require_fraction, require_positive
from co_jax.learner import Learner
from co_jax.methods.adversarial import size_statistics
from co_jax.methods.penalties import Weight, weight_at
from co_jax.types import Array, Batch, Classifier, Scalar, Statistics, Task


class Priors(NamedTuple):
    """A row for each training image."""

    start: Array
    momentum: Array
    period: Array  # when the row was written; an older row is reset as it is read


@dataclass(frozen=True)
class MomentumPrior:
    """L(z₁) + λ mean((z₁ - z₀)²), with z₀ the logits at the prior and z₁ after the step."""

    attack: SignStep = SignStep(Start("corner", clip=False))  # its start is the reset's
    momentum: float = 0.3
    weight: Weight = 10.0
    true_class_target: float = 0.6
    reset_every: float = 40 / 110  # of the run

    def __post_init__(self) -> None:
        require_fraction(self, "true_class_target")
        require_positive(self, "reset_every")

    def init(self, task: Task) -> Priors:
        shape = (task.train_examples, *task.batch_shape[1:])
        return Priors(jnp.zeros(shape), jnp.zeros(shape), jnp.full(task.train_examples, -1))

    def step(
        self, key: Array, learner: Learner, state: Priors, batch: Batch, epsilon: Scalar
    ) -> tuple[Learner, Priors, Statistics]:
        images, labels, indices = batch
        # Whole epochs, so that every image starts afresh in the same epoch.
        epochs = learner.total_steps // learner.steps_per_epoch
        period_epochs = math.ceil(round(self.reset_every * epochs, 6))
        period = learner.step // (period_epochs * learner.steps_per_epoch)
        current = per_image(state.period[indices] == period, images)
        noise = self.attack.start(derive(key, "attack"), images, epsilon)
        fresh = NORMS["linf"].project(noise, epsilon)
        prior = jnp.where(current, state.start[indices], fresh)
        momentum = jnp.where(current, state.momentum[indices], 0.0)

        def smoothing(classes: int) -> float:
            return (1 - self.true_class_target) * classes / (classes - 1)

        at_prior, gradient = input_gradient(
            learner.classifier,
            images + prior,
            lambda logits: cross_entropy(logits, labels, smoothing(logits.shape[-1])),
        )
        delta = self.attack.advance(prior, jnp.sign(gradient), images, epsilon)

        def consistency(classifier: Classifier, logits: Array) -> tuple[Array, None]:
            gap = jnp.mean((logits - classifier(images + prior)) ** 2)
            return weight_at(self.weight, epsilon) * gap, None

        learner, descent = learner.descend(
            images + delta, labels, consistency, smoothing(at_prior.shape[-1])
        )
        size = jnp.maximum(jnp.sum(jnp.abs(gradient)), 1e-30)
        momentum = gradient / size + self.momentum * momentum
        prior = self.attack.advance(prior, jnp.sign(momentum), images, epsilon)
        state = Priors(
            state.start.at[indices].set(prior),
            state.momentum.at[indices].set(momentum),
            state.period.at[indices].set(period),
        )
        return learner, state, descent.statistics | size_statistics(delta)
