"""Attacks that follow the sign of a gradient once. Steps are multiples of ε.

Below, g(z) is the input gradient of the cross-entropy at z, e the start, and α the step.
"""

from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp

from co_jax.attacks.starts import NO_NOISE, UNIFORM, Start, share_norm_with_start
from co_jax.errors import require_fraction, require_positive
from co_jax.norms import ALL_NORMS, NORMS, NormName, norm_field
from co_jax.ops.images import keep_in_range, per_image, rows
from co_jax.ops.keys import derive
from co_jax.ops.losses import loss_gradient
from co_jax.types import Array, Batch, Classifier, Perturbation, Scalar


@dataclass(frozen=True)
class SignStep:
    """δ = Proj(e + α sign g(x + e)): FGSM and kin (Goodfellow et al. 2015; Wong et al. 2020).

    In L2, sign g becomes g / ‖g‖. The variants below each override one part: `starts`,
    `probe` or `heading`.
    """

    start: Start = NO_NOISE
    step: float = 1.0
    project: bool = True  # back onto the ε-ball
    clip: bool = True  # keep the result in [0, 1]
    label_smoothing: float = 0.0
    threat_norm: NormName = norm_field()

    norms = ALL_NORMS

    def __post_init__(self) -> None:
        share_norm_with_start(self)
        require_fraction(self, "label_smoothing")

    def __call__(
        self, key: Array, classifier: Classifier, batch: Batch, epsilon: Scalar
    ) -> Perturbation:
        chex.assert_equal_shape_prefix([batch.images, batch.labels], 1)
        origin, point = self.starts(key, batch.images, epsilon)
        logits, gradient = self.probe(classifier, batch, point)
        heading = self.heading(derive(key, "heading"), gradient)
        delta = self.advance(origin, heading, batch.images, epsilon)
        return Perturbation(delta, point, logits, gradient)

    def starts(self, key: Array, images: Array, epsilon: Scalar) -> tuple[Array, Array]:
        """The term that the step is added to, and the point where the gradient is taken."""
        noise = self.start(key, images, epsilon)
        return noise, noise

    def probe(self, classifier: Classifier, batch: Batch, point: Array) -> tuple[Array, Array]:
        return loss_gradient(classifier, batch.images + point, batch.labels, self.label_smoothing)

    def heading(self, key: Array, gradient: Array) -> Array:
        return NORMS[self.threat_norm].steepest(gradient)

    def advance(self, origin: Array, heading: Array, images: Array, epsilon: Scalar) -> Array:
        """δ after the step, projected and clipped. It serves an attack on a loss of your own.

        Args:
            origin: The δ to step from, such as `attack.start(key, images, epsilon)`.
            heading: In L∞, the sign of the loss's gradient.
            images: The clean images.
            epsilon: The radius.
        """
        delta = origin + self.step * epsilon * heading
        delta = NORMS[self.threat_norm].project(delta, epsilon) if self.project else delta
        return keep_in_range(delta, images) if self.clip else delta


@dataclass(frozen=True)
class TwoStartStep(SignStep):
    """Diff-RS-FGSM: δ = Proj(e₁ + α sign g(x + (1 - t) e₁ + t e₂)) (Kang and Moosavi-Dezfooli)."""

    t: float = 0.5

    norms = ALL_NORMS

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fraction(self, "t")

    def starts(self, key: Array, images: Array, epsilon: Scalar) -> tuple[Array, Array]:
        first = self.start(key, images, epsilon)
        second = self.start(derive(key, "second start"), images, epsilon)
        return first, (1 - self.t) * first + self.t * second


@dataclass(frozen=True)
class NoiseAblation(SignStep):
    """RS-FGSM with its start left out of the sum, or out of the gradient."""

    noise_in_sum: bool = True
    noise_in_gradient: bool = True

    norms = ALL_NORMS

    def starts(self, key: Array, images: Array, epsilon: Scalar) -> tuple[Array, Array]:
        noise = self.start(key, images, epsilon)
        return self.noise_in_sum * noise, self.noise_in_gradient * noise


@dataclass(frozen=True)
class ZeroGrad(SignStep):
    """No step where |g| is below its image's quantile (Golgooni et al. 2021)."""

    quantile: float = 0.35

    def __post_init__(self) -> None:
        require_fraction(self, "quantile", "label_smoothing")

    def heading(self, key: Array, gradient: Array) -> Array:
        size = jnp.abs(gradient)
        threshold = per_image(jnp.quantile(rows(size), self.quantile, axis=1), size)
        return jnp.where(size < threshold, 0.0, jnp.sign(gradient))


@dataclass(frozen=True)
class RandomLengthStep(SignStep):
    """Each pixel takes a uniform share of the step (SORA; Teymourian et al. 2026)."""

    def heading(self, key: Array, gradient: Array) -> Array:
        return jax.random.uniform(key, gradient.shape, gradient.dtype) * jnp.sign(gradient)


@dataclass(frozen=True)
class MultiGrad(SignStep):
    """A step from zero, only where the gradients at several starts agree (Golgooni et al. 2021)."""

    start: Start = UNIFORM
    samples: int = 3

    def __post_init__(self) -> None:
        require_positive(self, "samples")
        require_fraction(self, "label_smoothing")

    def __call__(
        self, key: Array, classifier: Classifier, batch: Batch, epsilon: Scalar
    ) -> Perturbation:
        def sample(sample_key: Array) -> tuple[Array, Array, Array]:
            point = self.start(sample_key, batch.images, epsilon)
            return point, *self.probe(classifier, batch, point)

        points, logits, gradients = jax.lax.map(sample, jax.random.split(key, self.samples))
        votes = jnp.sum(jnp.sign(gradients), axis=0)
        heading = jnp.where(jnp.abs(votes) == self.samples, jnp.sign(votes), 0.0)
        delta = self.advance(jnp.zeros_like(heading), heading, batch.images, epsilon)
        return Perturbation(delta, points[0], logits[0], gradients[0])
