"""The measurements, each pure and jittable. NaN means that no image qualifies."""

from collections.abc import Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from co_jax.attacks.deepfool import DeepFool
from co_jax.norms import NORMS, NormName
from co_jax.ops.images import cosine, direction, is_nonzero, length, masked_mean
from co_jax.ops.losses import cross_entropy, is_correct, loss_gradient
from co_jax.types import Array, Attack, Batch, Classifier, Perturbation, Scalar, Statistics

DISTORTION_POINTS = 101


def deepfool_statistics(
    classifier: Classifier,
    batch: Batch,
    deepfool: DeepFool = DeepFool(),  # noqa: B008
) -> Statistics:
    """DF²'s mean L2 length, steps and rate of success, over the images that are right.

    Args:
        classifier: Maps images in [0, 1] to logits.
        batch: The images, with their labels.
        deepfool: The search; DF² by default.
    """
    crossing = deepfool(classifier, batch.images, batch.labels)
    right = ~crossing.already_wrong
    return {
        "deepfool_length": _mean_or_nan(length(crossing.delta), right),
        "deepfool_steps": _mean_or_nan(crossing.steps, right),
        "deepfool_converged": _mean_or_nan(crossing.converged, right),
    }


class LocalGradients(NamedTuple):
    """Each image's own input gradient of the cross-entropy, there and at a random point nearby."""

    at_image: Array
    nearby: Array

    @property
    def length(self) -> Array:
        """The mean L2 length at the images."""
        return jnp.mean(length(self.at_image))

    @property
    def alignment(self) -> Array:
        """The mean cosine of the two, leaving out zeros (Andriushchenko and Flammarion, 2020)."""
        both = is_nonzero(self.at_image) & is_nonzero(self.nearby)
        return masked_mean(cosine(self.at_image, self.nearby), both)


def nearby_points(key: Array, images: Array, epsilon: Scalar, norm: NormName = "linf") -> Array:
    """Uniform in the ball, and not clipped to [0, 1]."""
    return images + epsilon * NORMS[norm].uniform(key, images)


def local_gradients(
    key: Array, classifier: Classifier, batch: Batch, epsilon: Scalar, norm: NormName = "linf"
) -> LocalGradients:
    """The input gradients at the images and nearby, with their `length` and `alignment`.

    Args:
        key: A JAX random key.
        classifier: Maps images in [0, 1] to logits.
        batch: The images, with their labels.
        epsilon: The radius.
        norm: `linf` or `l2`.
    """
    points = jnp.concatenate([batch.images, nearby_points(key, batch.images, epsilon, norm)])
    _, gradients = loss_gradient(classifier, points, jnp.tile(batch.labels, 2))
    return LocalGradients(*jnp.split(gradients, 2))


def attack_statistics(
    key: Array,
    classifier: Classifier,
    batch: Batch,
    epsilon: Scalar,
    attack: Attack,
    norm: NormName = "linf",
) -> Statistics:
    """The perturbation's length, its cosines, the loss that it adds, and how two draws differ.

    Args:
        key: A JAX random key.
        classifier: Maps images in [0, 1] to logits.
        batch: The images, with their labels.
        epsilon: The radius.
        attack: The training attack.
        norm: The attack's, `linf` or `l2`.
    """
    draws = two_draws(key, classifier, batch, epsilon, attack)
    logits = classifier(jnp.concatenate([batch.images, batch.images + draws.delta[0]]))
    clean, attacked = jnp.split(logits, 2)
    return draw_statistics(draws, clean, attacked, batch.labels, norm)


def two_draws(
    key: Array, classifier: Classifier, batch: Batch, epsilon: Scalar, attack: Attack
) -> Perturbation:
    return jax.lax.map(lambda k: attack(k, classifier, batch, epsilon), jax.random.split(key))


def draw_statistics(
    draws: Perturbation, clean: Array, attacked: Array, labels: Array, norm: NormName
) -> Statistics:
    """From `two_draws`, and the logits at the images and at the first draw."""
    (delta, redrawn), start, gradient = draws.delta, draws.start[0], draws.gradient[0]
    return {
        "attack_length": jnp.mean(length(delta)),
        "attack_start_cosine": _mean_or_nan(cosine(delta, start), is_nonzero(start)),
        "attack_sign_cosine": masked_mean(
            cosine(delta, NORMS[norm].steepest(gradient)), is_nonzero(gradient)
        ),
        "loss_gap": jnp.mean(cross_entropy(attacked, labels) - cross_entropy(clean, labels)),
        # This is 1 - cosine, in a form that gives 0 for equal draws, even for zero ones.
        "diversity": jnp.mean(length(direction(delta) - direction(redrawn)) ** 2) / 2,
    }


def correct_along_ray(
    classifier: Classifier, batch: Batch, delta: Array, fractions: Array | Sequence[float]
) -> Array:
    """Whether x + kδ is classified correctly: a row for each k, a column for each image."""
    chex.assert_equal_shape([batch.images, delta])
    return jax.lax.map(
        lambda k: is_correct(classifier(batch.images + k * delta), batch.labels),
        jnp.asarray(fractions),
    )


def ray_accuracy(
    classifier: Classifier, batch: Batch, delta: Array, fractions: Array | Sequence[float]
) -> Array:
    """The accuracy at x + kδ, for each k in `fractions`.

    Args:
        classifier: Maps images in [0, 1] to logits.
        batch: The images, with their labels.
        delta: A perturbation for each image.
        fractions: The values of k.
    """
    return jnp.mean(correct_along_ray(classifier, batch, delta, fractions), axis=1)


def distortion(classifier: Classifier, batch: Batch, delta: Array) -> Array:
    """Of the images right at x and x + δ, the share wrong in between (Kim, Lee and Lee, 2021).

    Args:
        classifier: Maps images in [0, 1] to logits.
        batch: The images, with their labels.
        delta: A perturbation for each image.
    """
    fractions = jnp.linspace(0, 1, DISTORTION_POINTS)
    return distorted_share(correct_along_ray(classifier, batch, delta, fractions))


def distorted_share(correct: Array) -> Array:
    """From a row for each point of a ray."""
    return _mean_or_nan(~jnp.all(correct, axis=0), correct[0] & correct[-1])


def _mean_or_nan(values: Array, qualifies: Array) -> Array:
    return jnp.where(jnp.any(qualifies), masked_mean(values, qualifies), jnp.nan)
