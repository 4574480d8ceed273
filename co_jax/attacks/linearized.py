"""DF∞-1: one L∞ DeepFool step, as a training attack (Kang and Moosavi-Dezfooli 2021)."""

from dataclasses import dataclass

import jax.numpy as jnp

from co_jax.attacks.starts import NO_NOISE, Start, share_norm_with_start
from co_jax.norms import ALL_NORMS, NORMS, NormName, norm_field
from co_jax.ops.images import keep_in_range, per_image, rows
from co_jax.ops.losses import highest, input_gradient
from co_jax.types import Array, Batch, Classifier, Perturbation, Scalar


def runner_up_margin(logits: Array) -> Array:
    """The second-highest logit less the highest. The label plays no part."""
    best, runner_up = highest(logits, 2)
    return jnp.where(jnp.isneginf(runner_up), 0, runner_up - best)


def steps_to_boundary(margins: Array, gradients: Array, norm: NormName) -> Array:
    """In L∞, (|f| / ‖w‖₁ + 1e-9) sign w."""
    headings = NORMS[norm].steepest(gradients)
    slopes = jnp.maximum(jnp.sum(rows(gradients * headings), axis=1), 1e-20)
    return per_image(jnp.abs(margins) / slopes + 1e-9, headings) * headings


@dataclass(frozen=True)
class DeepFoolStep:
    """δ = Proj(e + 1.02 r(x + e)), where r reaches the linearised boundary with the runner-up."""

    start: Start = NO_NOISE
    overshoot: float = 0.02
    threat_norm: NormName = norm_field()

    norms = ALL_NORMS
    ignores_labels = True

    def __post_init__(self) -> None:
        share_norm_with_start(self)

    def __call__(
        self, key: Array, classifier: Classifier, batch: Batch, epsilon: Scalar
    ) -> Perturbation:
        start = self.start(key, batch.images, epsilon)
        # One gradient for the batch: under vmap, batch norm would see each image alone.
        logits, gradient = input_gradient(classifier, batch.images + start, runner_up_margin)
        delta = self.advance(start, logits, gradient, batch.images, epsilon)
        return Perturbation(delta, start, logits, gradient)

    def advance(
        self, start: Scalar, logits: Array, gradient: Array, images: Array, epsilon: Scalar
    ) -> Array:
        """δ, given the logits and the gradient of their `runner_up_margin` at the start."""
        step = steps_to_boundary(runner_up_margin(logits), gradient, self.threat_norm)
        delta = NORMS[self.threat_norm].project(start + (1 + self.overshoot) * step, epsilon)
        return keep_in_range(delta, images)
