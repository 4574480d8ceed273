"""Projected gradient descent (Madry et al. 2018)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from co_jax.attacks.single_step import SignStep
from co_jax.attacks.starts import UNIFORM, Start, share_norm_with_start
from co_jax.errors import require_positive
from co_jax.norms import ALL_NORMS, NORMS, NormName, norm_field
from co_jax.ops.losses import is_correct, loss_gradient
from co_jax.types import Array, Batch, Classifier, Perturbation, Scalar


@dataclass(frozen=True)
class PGD:
    """δ ← Proj(δ + α sign g(x + δ)), `steps` times. The step α is a multiple of ε."""

    steps: int = 10
    step: float = 0.25
    start: Start = UNIFORM
    threat_norm: NormName = norm_field()

    norms = ALL_NORMS

    def __post_init__(self) -> None:
        share_norm_with_start(self)
        require_positive(self, "steps")

    def __call__(
        self, key: Array, classifier: Classifier, batch: Batch, epsilon: Scalar
    ) -> Perturbation:
        start = self.start(key, batch.images, epsilon)
        delta, (logits, gradients) = self._walk(start, classifier, batch, epsilon)
        return Perturbation(delta, start, logits[0], gradients[0])

    def is_survived(
        self, key: Array, classifier: Classifier, batch: Batch, epsilon: Scalar
    ) -> Array:
        """Whether each image is right at the start and after every step."""
        start = self.start(key, batch.images, epsilon)
        delta, (logits, _) = self._walk(start, classifier, batch, epsilon)
        at_the_end = is_correct(classifier(batch.images + delta), batch.labels)
        return at_the_end & jnp.all(is_correct(logits, batch.labels), axis=0)

    def advance(self, delta: Array, gradient: Array, images: Array, epsilon: Scalar) -> Array:
        """One step. Training, the monitor and the evaluation all take this one."""
        one = SignStep(step=self.step, threat_norm=self.threat_norm)
        return one.advance(delta, NORMS[self.threat_norm].steepest(gradient), images, epsilon)

    def _walk(
        self, start: Array, classifier: Classifier, batch: Batch, epsilon: Scalar
    ) -> tuple[Array, tuple[Array, Array]]:
        """The last δ, and the logits and gradient before each step."""

        def advance(delta: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
            logits, gradient = loss_gradient(classifier, batch.images + delta, batch.labels)
            return self.advance(delta, gradient, batch.images, epsilon), (logits, gradient)

        return jax.lax.scan(advance, start, length=self.steps)
