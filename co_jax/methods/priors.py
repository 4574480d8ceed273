"""Methods in which each image's attack starts from its own past ones."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from co_jax.attacks import UNIFORM, SignStep, Start
from co_jax.errors import require, require_fraction, require_positive
from co_jax.learner import Learner
from co_jax.methods.adversarial import size_statistics
from co_jax.methods.guided import guided_step, smoothed_loss, squared_gap, unit_sum
from co_jax.methods.penalties import Weight, weight_at
from co_jax.norms import NORMS
from co_jax.ops.images import keep_in_range, length, per_image
from co_jax.ops.keys import derive
from co_jax.ops.losses import as_classes, filled, input_gradient, logit_of
from co_jax.types import Array, Batch, Classifier, Scalar, Statistics, Task

FROM_A_CORNER = SignStep(Start("corner", clip=False))


def period_of(learner: Learner, share: float) -> Array:
    """How many such shares of the run are over. In whole epochs, so all images change together."""
    return learner.epoch // math.ceil(round(share * learner.epochs, 6))


def fresh_prior(key: Array, attack: SignStep, images: Array, epsilon: Scalar) -> Array:
    return NORMS["linf"].project(attack.start(derive(key, "attack"), images, epsilon), epsilon)


def with_rows(table: Array, indices: Array, rows: ArrayLike) -> Array:
    """A batch holds no image twice. Told so, a GPU's deterministic write need not sort."""
    return table.at[indices].set(rows, unique_indices=True)


class Priors(NamedTuple):
    """A row for each training image."""

    start: Array
    momentum: Array
    period: Array  # when the row was written; an older row is reset as it is read


@dataclass(frozen=True)
class MomentumPrior:
    """FGSM-MEP: L(z₁) + λ mean((z₁ - z₀)²) (Jia et al. 2022).

    z₀ are the logits at the image's prior, and z₁ after the step.
    """

    attack: SignStep = FROM_A_CORNER  # its start is the reset's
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
        period = period_of(learner, self.reset_every)
        current = per_image(state.period[indices] == period, images)
        fresh = fresh_prior(key, self.attack, images, epsilon)
        prior = jnp.where(current, state.start[indices], fresh)
        momentum = jnp.where(current, state.momentum[indices], 0.0)

        def tie(after: Array, before: Array) -> Array:
            return weight_at(self.weight, epsilon) * squared_gap(after, before)

        loss = smoothed_loss(labels, self.true_class_target)
        done = guided_step(learner, batch, prior, self.attack, epsilon, loss, tie)
        momentum = unit_sum(done.gradient) + self.momentum * momentum
        prior = self.attack.advance(prior, jnp.sign(momentum), images, epsilon)
        state = Priors(
            with_rows(state.start, indices, prior),
            with_rows(state.momentum, indices, momentum),
            with_rows(state.period, indices, period),
        )
        return done.learner, state, done.statistics


class PastAttacks(NamedTuple):
    """A row for each training image."""

    delta: Array
    is_set: Array


@dataclass(frozen=True)
class FusedPrior:
    """FGSM-PCO: trains between an image's last perturbation p and its new one δ.

    With z₀ and z₁ the logits at those, z₂ at c p + stretch (1 - c) δ, and c = 1 - softmax(z₀)_y,
    the loss is L(z₂) + λ |mean((z₁ - z₀)²) - mean((z₁ - z₂)²)|.
    """

    attack: SignStep = FROM_A_CORNER  # its start is each image's first
    stretch: float = 1.5
    weight: Weight = 10.0
    true_class_target: float = 0.6

    def __post_init__(self) -> None:
        require_fraction(self, "true_class_target")

    def init(self, task: Task) -> PastAttacks:
        count = task.train_examples
        return PastAttacks(jnp.zeros((count, *task.batch_shape[1:])), jnp.zeros(count, bool))

    def priors_share(self, at_prior: Array, labels: Array) -> Array:
        """c, for each image. It carries a gradient."""
        return 1 - logit_of(jax.nn.softmax(at_prior), as_classes(labels))

    def step(
        self, key: Array, learner: Learner, state: PastAttacks, batch: Batch, epsilon: Scalar
    ) -> tuple[Learner, PastAttacks, Statistics]:
        images, labels, indices = batch
        fresh = fresh_prior(key, self.attack, images, epsilon)
        prior = jnp.where(per_image(state.is_set[indices], images), state.delta[indices], fresh)
        loss = smoothed_loss(labels, self.true_class_target)
        _, gradient = input_gradient(learner.classifier, images + prior, loss)
        delta = self.attack.advance(prior, jnp.sign(gradient), images, epsilon)

        def objective(classifier: Classifier, after: Array) -> tuple[Array, Statistics]:
            before = classifier(images + prior)
            share = per_image(self.priors_share(before, labels), images)
            fused = classifier(images + share * prior + self.stretch * (1 - share) * delta)
            # Not `squared_gap`, with which XLA would round saved runs' gradients otherwise.
            shifts = (filled(after - each, jnp.isneginf(after), 0.0) for each in (before, fused))
            gap = jnp.abs(jnp.subtract(*(jnp.mean(shift**2) for shift in shifts)))
            fit, penalty = jnp.mean(loss(fused)), weight_at(self.weight, epsilon) * gap
            return fit + penalty, {"train_loss": fit, "penalty": penalty}

        learner, descent = learner.descend(images + delta, labels, objective, loss=jnp.zeros_like)
        state = PastAttacks(
            with_rows(state.delta, indices, delta), with_rows(state.is_set, indices, True)
        )
        return learner, state, descent.statistics | descent.extra | size_statistics(delta)


class Hardness(NamedTuple):
    """A row for each training image."""

    prior: Array  # in the frame of the padded image
    squared_gradient: Array  # a running mean of its squared length
    period: Array  # when the prior was written; an older one is reset as it is read


@dataclass(frozen=True)
class Atas:
    """Steps from the image's last perturbation, and less far where its gradient is long.

    ATAS's step is longest / (1 + √v / scale), held within `limits`, times `unit`. v is a running
    mean of the gradient's squared length.
    """

    attack: SignStep = SignStep(UNIFORM)  # its start is the reset's, and its step the warm-up's
    longest: float = 2.0
    limits: tuple[float, float] = (0.5, 1.75)
    scale: float = 1.28  # the authors' 0.01, for the mean loss of 128 images
    warm_up: float = 5 / 30  # of the run
    reset_every: float = 10 / 30
    unit: float | None = 8 / 255  # in pixels, at any radius; None makes it ε

    def __post_init__(self) -> None:
        require_positive(self, "scale", "reset_every", "unit")
        require_fraction(self, "warm_up")
        require(self.limits[0] <= self.limits[1], "Give the lower of `limits` first.")

    def init(self, task: Task) -> Hardness:
        count, (_, height, width, channels) = task.train_examples, task.batch_shape
        frame = (height + 2 * task.padding, width + 2 * task.padding, channels)
        return Hardness(jnp.zeros((count, *frame)), jnp.zeros(count), jnp.full(count, -1))

    def step(
        self, key: Array, learner: Learner, state: Hardness, batch: Batch, epsilon: Scalar
    ) -> tuple[Learner, Hardness, Statistics]:
        images, labels, indices = batch
        period, frames = period_of(learner, self.reset_every), state.prior[indices]
        noise = Start(self.attack.start.shape, self.attack.start.radius, clip=False)
        fresh = noise(derive(key, "attack"), frames, epsilon)
        frames = jnp.where(per_image(state.period[indices] == period, frames), frames, fresh)
        start = keep_in_range(learner.view.read(frames) if learner.view else frames, images)
        _, gradient = self.attack.probe(learner.as_evaluated, batch, start)

        is_adaptive = learner.has_reached(self.warm_up)
        squared = is_adaptive * (state.squared_gradient[indices] + length(gradient) ** 2) / 2
        adaptive = jnp.clip(self.longest / (1 + jnp.sqrt(squared) / self.scale), *self.limits)
        if self.unit is not None:
            adaptive *= self.unit / jnp.where(epsilon > 0, epsilon, self.unit)
        steps = jnp.where(is_adaptive, adaptive, self.attack.step)
        plain = SignStep(project=self.attack.project, clip=self.attack.clip)
        delta = plain.advance(start, per_image(steps, images) * jnp.sign(gradient), images, epsilon)

        frames = learner.view.write(frames, delta) if learner.view else delta
        learner, descent = learner.descend(images + delta, labels)
        state = Hardness(
            with_rows(state.prior, indices, frames),
            with_rows(state.squared_gradient, indices, squared),
            with_rows(state.period, indices, period),
        )
        statistics = descent.statistics | size_statistics(delta)
        return learner, state, statistics | {"attack_step": jnp.mean(steps)}
