"""State for each image: its own radius, after instance-adaptive training (Balaji et al. 2019).

python -m experiments.train --recipe=demo --method=examples/per_example.py:method --workdir=runs/own
co_jax.Run.open("runs/own").method_state()  # each image's radius, as a share of ε
"""

from dataclasses import dataclass

import jax.numpy as jnp

from co_jax.attacks import RS_FGSM
from co_jax.learner import Learner
from co_jax.ops.losses import is_correct
from co_jax.types import Array, Attack, Batch, Scalar, Statistics, Task


@dataclass(frozen=True)
class OwnRadius:
    """An image's radius grows while the model withstands its attack, and else shrinks."""

    attack: Attack = RS_FGSM
    change: float = 0.1

    def init(self, task: Task) -> Array:
        return jnp.full(task.train_examples, 0.5)

    def step(
        self, key: Array, learner: Learner, shares: Array, batch: Batch, epsilon: Scalar
    ) -> tuple[Learner, Array, Statistics]:
        own = shares[batch.indices]
        found = self.attack(key, learner.classifier, batch, epsilon)
        attacked = batch.images + own[:, None, None, None] * found.delta
        learner, descent = learner.descend(attacked, batch.labels)
        own += jnp.where(is_correct(descent.logits, batch.labels), self.change, -self.change)
        shares = shares.at[batch.indices].set(own.clip(0, 1), unique_indices=True)
        return learner, shares, descent.statistics | {"radius_share": own.clip(0, 1).mean()}


method = OwnRadius()
