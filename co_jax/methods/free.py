"""Free adversarial training (Shafahi et al. 2019, in Wong et al.'s version)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from co_jax.attacks import SignStep
from co_jax.errors import require_positive
from co_jax.learner import Learner
from co_jax.methods.adversarial import size_statistics
from co_jax.norms import ALL_NORMS, NORMS
from co_jax.types import Array, Batch, Scalar, Statistics, Task

Carry = tuple[Learner, Array]


@dataclass(frozen=True)
class Free:
    """Repeats each batch. One backward pass moves both the weights and δ, which is never reset."""

    attack: SignStep = SignStep()
    repeats: int = 8

    norms = ALL_NORMS

    def __post_init__(self) -> None:
        require_positive(self, "repeats")

    def init(self, task: Task) -> Array:
        return jnp.zeros(task.batch_shape)

    def step(
        self, key: Array, learner: Learner, state: Array, batch: Batch, epsilon: Scalar
    ) -> tuple[Learner, Array, Statistics]:
        def repeat(carry: Carry, part: Array) -> tuple[Carry, Statistics]:
            learner, delta = carry
            learner = learner.replace(part=part)
            learner, descent = learner.descend(batch.images + delta, batch.labels)
            heading = NORMS[self.attack.threat_norm].steepest(descent.input_gradient)
            moved = self.attack.advance(delta, heading, batch.images, epsilon)
            return (learner, moved), descent.statistics | size_statistics(delta)

        parts = jnp.arange(1, self.repeats + 1) / self.repeats
        (learner, state), statistics = jax.lax.scan(repeat, (learner, state), parts)
        return learner, state, jax.tree.map(jnp.mean, statistics)
