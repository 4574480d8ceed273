"""One step from a start that is known to be good, and a descent that ties the two ends together."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import optax

from co_jax.attacks import SignStep
from co_jax.learner import Learner, Loss
from co_jax.methods.adversarial import size_statistics
from co_jax.ops.losses import as_targets, input_gradient, logit_shift, soft_cross_entropy
from co_jax.types import Array, Batch, Classifier, Scalar, Statistics


class Guided(NamedTuple):
    learner: Learner
    statistics: Statistics
    gradient: Array  # at the start


def smoothed_loss(labels: Array, true_class_target: float) -> Loss:
    """Cross-entropy against targets whose rest is shared evenly by the other classes."""

    def loss(logits: Array) -> Array:
        classes = logits.shape[-1]
        truth = as_targets(labels, classes)
        targets = optax.smooth_labels(truth, (1 - true_class_target) * classes / (classes - 1))
        return soft_cross_entropy(logits, labels, targets, 1 - truth)

    return loss


def squared_gap(first: Array, second: Array) -> Array:
    """The mean over images and classes."""
    return jnp.mean(logit_shift(first, second) ** 2)


def unit_sum(gradient: Array) -> Array:
    """Divided by the L1 length of the whole batch."""
    return gradient / jnp.maximum(jnp.sum(jnp.abs(gradient)), 1e-30)


def guided_step(
    learner: Learner,
    batch: Batch,
    start: Array,
    attack: SignStep,
    epsilon: Scalar,
    loss: Loss,
    tie: Callable[[Array, Array], Array],
) -> Guided:
    """Descends on loss(z₁) + tie(z₁, z₀), with z₀ the logits at the start and z₁ after the step."""
    images, labels, _ = batch
    _, gradient = input_gradient(learner.classifier, images + start, loss)
    delta = attack.advance(start, jnp.sign(gradient), images, epsilon)

    def penalty(classifier: Classifier, logits: Array) -> tuple[Array, None]:
        return tie(logits, classifier(images + start)), None

    learner, descent = learner.descend(images + delta, labels, penalty, loss=loss)
    return Guided(learner, descent.statistics | size_statistics(delta), gradient)
