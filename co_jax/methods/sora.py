"""SORA: a step that shrinks as the loss stops being linear (Teymourian et al. 2026)."""

import dataclasses
from dataclasses import dataclass

import jax.numpy as jnp

from co_jax.attacks import UNIFORM, RandomLengthStep, SignStep
from co_jax.errors import require_fraction, require_positive
from co_jax.learner import Learner
from co_jax.methods.adversarial import step_statistics
from co_jax.ops.images import rows
from co_jax.ops.keys import derive
from co_jax.types import Array, Batch, Scalar, Statistics, Task


def slope_ratio(before: Array, after: Array) -> Array:
    """The loss's slope along sign g after the step over that before it; 1 if it is affine."""
    slope_after = jnp.sum(rows(jnp.sign(before) * after), axis=1)
    return jnp.mean(slope_after / jnp.maximum(jnp.sum(rows(jnp.abs(before)), axis=1), 1e-12))


@dataclass(frozen=True)
class Sora:
    """α = α_max min(1, tolerance / (1 - v)), where the state v is a running slope ratio."""

    attack: SignStep = RandomLengthStep(UNIFORM, step=2.0, project=False)
    tolerance: float = 0.02
    decay: float = 0.95
    first_ratio: float = 0.99

    def __post_init__(self) -> None:
        require_positive(self, "tolerance")
        require_fraction(self, "decay", "first_ratio")

    def init(self, task: Task) -> Array:
        return jnp.float32(self.first_ratio)

    def step(
        self, key: Array, learner: Learner, state: Array, batch: Batch, epsilon: Scalar
    ) -> tuple[Learner, Array, Statistics]:
        step = self.attack.step * self.tolerance / jnp.maximum(1 - state, self.tolerance)
        # The ratio compares two gradients, so both must be of the same loss.
        attack = dataclasses.replace(
            self.attack,
            step=step,  # type: ignore[arg-type]
            label_smoothing=learner.label_smoothing,
        )
        found = attack(derive(key, "attack"), learner.classifier, batch, epsilon)
        learner, descent = learner.descend(batch.images + found.delta, batch.labels)
        ratio = jnp.clip(slope_ratio(found.gradient, descent.input_gradient), -1, 1)
        state = self.decay * state + (1 - self.decay) * ratio
        return learner, state, step_statistics(found, descent, batch.labels) | {"attack_step": step}
