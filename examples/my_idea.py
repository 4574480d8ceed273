"""A method of your own: RS-FGSM whose radius grows over the first part of the run.

python -m experiments.train --recipe=demo --method=examples/my_idea.py:method --set=method.ramp=0.3
"""

from dataclasses import dataclass

import jax.numpy as jnp

from co_jax.attacks import RS_FGSM
from co_jax.learner import Learner
from co_jax.types import Array, Attack, Batch, Scalar, Statistics, Task


@dataclass(frozen=True)
class GrowingRadius:
    attack: Attack = RS_FGSM
    ramp: float = 0.5

    def init(self, task: Task) -> None:
        return None  # any arrays returned here are checkpointed, and come back as `state`

    def step(
        self, key: Array, learner: Learner, state: None, batch: Batch, epsilon: Scalar
    ) -> tuple[Learner, None, Statistics]:
        radius = epsilon * jnp.minimum(learner.progress / self.ramp, 1)
        found = self.attack(key, learner.classifier, batch, radius)
        learner, descent = learner.descend(batch.images + found.delta, batch.labels)
        return learner, state, descent.statistics | {"radius": radius}


method = GrowingRadius()
