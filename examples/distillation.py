"""Distillation from a robust teacher, after ARD (Goldblum et al. 2020), with one step.

teacher = co_jax.Run.open("runs/teacher").classifier()
co_jax.train(Distillation(teacher), "cyclic", workdir="runs/student")
"""

from dataclasses import dataclass

import jax.numpy as jnp

from co_jax.attacks import RS_FGSM
from co_jax.learner import Learner
from co_jax.ops.losses import divergence
from co_jax.types import Array, Attack, Batch, Classifier, Scalar, Statistics, Task


@dataclass(frozen=True)
class Distillation:
    """The student at x + δ learns the teacher's softened answer at x."""

    teacher: Classifier  # passed to the step, and never saved in a checkpoint
    attack: Attack = RS_FGSM
    temperature: float = 4.0

    def init(self, task: Task) -> None:
        return None

    def step(
        self, key: Array, learner: Learner, state: None, batch: Batch, epsilon: Scalar
    ) -> tuple[Learner, None, Statistics]:
        found = self.attack(key, learner.classifier, batch, epsilon)
        taught, heat = self.teacher(batch.images), self.temperature

        def loss(logits: Array) -> Array:
            return heat**2 * divergence(taught / heat, logits / heat)

        learner, descent = learner.descend(batch.images + found.delta, batch.labels, loss=loss)
        agreement = jnp.mean(descent.logits.argmax(axis=1) == taught.argmax(axis=1))
        return learner, state, descent.statistics | {"agreement": agreement}
