"""Methods whose attacks start from a perturbation that many images share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from co_jax.attacks import CORNER, UNIFORM, SignStep, Start
from co_jax.errors import require, require_fraction, require_positive
from co_jax.learner import Learner, Loss
from co_jax.methods.guided import guided_step, squared_gap, unit_sum
from co_jax.methods.penalties import Weight, weight_at
from co_jax.ops.images import keep_in_range, per_image
from co_jax.ops.keys import derive
from co_jax.ops.losses import (
    as_classes,
    as_targets,
    cross_entropy,
    filled,
    input_gradient,
    soft_cross_entropy,
)
from co_jax.types import Array, Batch, Scalar, Statistics, Task


class Universals(NamedTuple):
    """A row for each group of images."""

    start: Array  # in multiples of ε
    momentum: Array
    is_set: Array  # one flag for all


@dataclass(frozen=True)
class UniversalPrior:
    """FGSM-UAP: FGSM-MEP's step and loss, from one perturbation, or one for each class."""

    attack: SignStep = SignStep(CORNER, label_smoothing=0.4)  # the descent smooths alike
    by_class: bool = False
    radius: float = 1.25  # of the shared perturbation, and its step
    momentum: float = 0.3
    weight: Weight = 10.0

    def init(self, task: Task) -> Universals:
        shape = (task.num_classes if self.by_class else 1, *task.batch_shape[1:])
        return Universals(jnp.zeros(shape), jnp.zeros(shape), jnp.zeros((), bool))

    def step(
        self, key: Array, learner: Learner, state: Universals, batch: Batch, epsilon: Scalar
    ) -> tuple[Learner, Universals, Statistics]:
        images, labels, _ = batch
        groups = as_classes(labels) if self.by_class else jnp.zeros(len(labels), jnp.int32)
        noise = Start(self.attack.start.shape, self.attack.start.radius, clip=False)
        first = noise(derive(key, "attack"), state.start, self.radius)
        shared = jnp.where(state.is_set, state.start, first)
        start = keep_in_range(epsilon * jnp.clip(shared[groups], -1, 1), images)

        def loss(logits: Array) -> Array:
            return cross_entropy(logits, labels, self.attack.label_smoothing)

        def tie(after: Array, before: Array) -> Array:
            return weight_at(self.weight, epsilon) * squared_gap(after, before)

        done = guided_step(learner, batch, start, self.attack, epsilon, loss, tie)
        members = jax.nn.one_hot(groups, len(shared))
        counts = per_image(members.sum(axis=0), shared)
        sums = jnp.tensordot(members, unit_sum(done.gradient), (0, 0), precision="highest")
        momentum = sums / jnp.maximum(counts, 1) + self.momentum * state.momentum
        moved = jnp.clip(shared + self.radius * jnp.sign(momentum), -self.radius, self.radius)
        state = Universals(  # a class that the batch lacks stays as it was
            jnp.where(counts > 0, moved, shared),
            jnp.where(counts > 0, momentum, state.momentum),
            jnp.ones((), bool),
        )
        return done.learner, state, done.statistics


def jensen_shannon(first: Array, second: Array) -> Array:
    """Between the softmaxes of two batches of logits, for each image."""
    logs = jax.nn.log_softmax(jnp.stack([first, second]))
    logs = filled(logs, jnp.isneginf(logs), -1e30)  # so that 0 log 0 is 0, with a gradient
    log_middle = jnp.logaddexp(*logs) - math.log(2)
    return jnp.mean(jnp.sum(jnp.exp(logs) * (logs - log_middle), axis=-1), axis=0)


def randomly_smoothed(key: Array, labels: Array, smoothing: float) -> Loss:
    """Cross-entropy against targets whose `smoothing` is split at random over the other classes."""

    def loss(logits: Array) -> Array:
        truth = as_targets(labels, logits.shape[-1])
        others = (1 - truth) * (1 - jax.random.uniform(key, logits.shape))  # never all zero
        others /= others.sum(axis=1, keepdims=True)
        targets = (1 - smoothing) * truth + smoothing * others
        return soft_cross_entropy(logits, labels, targets, others)

    return loss


class LabelSigns(NamedTuple):
    signs: Array  # a row for each class
    due_step: Array


@dataclass(frozen=True)
class Liet:
    """Starts from what the network reads into a grey image as each class: LIET.

    The loss is L(z₁) + λ JS(softmax z₀, softmax z₁), and λ rises by the epoch to `weight`.
    """

    attack: SignStep = SignStep(UNIFORM)  # its start replaces some of the pixels
    weight: Weight = 100.0
    label_smoothing: float = 0.6
    replaced: tuple[float, float] = (0.1, 0.5)  # their share is drawn from this range
    every: int = 20  # batches between two readings of the grey image

    def __post_init__(self) -> None:
        require_positive(self, "every")
        require_fraction(self, "label_smoothing")
        low, high = self.replaced
        require(0 <= low <= high <= 1, "`replaced` is two shares from 0 to 1, the lower first.")

    def init(self, task: Task) -> LabelSigns:
        require(
            self.label_smoothing < 1 - 1 / task.num_classes,
            f"With {task.num_classes} classes, that smoothing would favour a wrong one. Lower it, "
            "as with `overrides=['method.label_smoothing=0.3']`.",
        )
        return LabelSigns(jnp.zeros((task.num_classes, *task.batch_shape[1:])), jnp.int32(0))

    def branch_shares(self, means: Mapping[str, float]) -> tuple[float, ...]:
        return (1 / self.every,)

    def step(
        self, key: Array, learner: Learner, state: LabelSigns, batch: Batch, epsilon: Scalar
    ) -> tuple[Learner, LabelSigns, Statistics]:
        images, labels, _ = batch

        def read_grey_image() -> LabelSigns:
            classes, grey = jnp.arange(len(state.signs)), jnp.full_like(state.signs, 0.5)
            loss = randomly_smoothed(derive(key, "grey"), classes, self.label_smoothing)
            _, gradient = input_gradient(learner.as_evaluated, grey, loss)
            return LabelSigns(jnp.sign(gradient), learner.step + self.every)

        state = jax.lax.cond(learner.step >= state.due_step, read_grey_image, lambda: state)
        share = jax.random.uniform(derive(key, "share"), (), float, *self.replaced)
        is_replaced = jax.random.bernoulli(derive(key, "pixels"), share, images.shape)
        # Noise is as likely with either sign, so only the class's part needs one.
        signs = state.signs[as_classes(labels)]
        of_class = jax.random.rademacher(derive(key, "sign"), ()) * epsilon * signs
        noise = self.attack.start(derive(key, "attack"), images, epsilon)
        start = keep_in_range(jnp.where(is_replaced, noise, of_class), images)
        weight = weight_at(self.weight, epsilon) * (learner.epoch + 1) / learner.epochs

        def tie(after: Array, before: Array) -> Array:
            return weight * jnp.mean(jensen_shannon(after, before))

        loss = randomly_smoothed(derive(key, "targets"), labels, self.label_smoothing)
        done = guided_step(learner, batch, start, self.attack, epsilon, loss, tie)
        return done.learner, state, done.statistics
