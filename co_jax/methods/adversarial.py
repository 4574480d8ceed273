"""The usual method: one attack, one descent, and perhaps a penalty."""

from dataclasses import dataclass

import jax.numpy as jnp

from co_jax.errors import require
from co_jax.learner import Descent, Learner
from co_jax.norms import ALL_NORMS
from co_jax.ops.images import cosine, direction, length, rows
from co_jax.ops.keys import derive
from co_jax.ops.losses import log_odds
from co_jax.types import (
    Array,
    Attack,
    Batch,
    Classifier,
    Penalty,
    Perturbation,
    PyTree,
    Scalar,
    Statistics,
    Task,
)


def size_statistics(delta: Array) -> Statistics:
    return {"perturbation_length": jnp.mean(length(delta))}


def step_statistics(found: Perturbation, descent: Descent, labels: Array) -> Statistics:
    """The descent's own, and the signs of a collapse that the step's passes give for free."""
    is_abnormal = log_odds(descent.logits, labels) < log_odds(found.logits, labels)
    spread = jnp.sum(jnp.abs(rows(direction(found.gradient))), axis=1) ** 2
    signs = {
        "pert_align": jnp.mean(cosine(found.gradient, descent.input_gradient)),
        "abnormal_share": jnp.mean(is_abnormal),
        "participation_ratio": jnp.mean(spread),
    }
    return descent.statistics | size_statistics(found.delta) | signs


@dataclass(frozen=True)
class Adversarial:
    """Descends on CE(f(x + δ), y) + penalty. Without an attack, it is standard training."""

    attack: Attack | None
    penalty: Penalty | None = None

    norms = ALL_NORMS

    def __post_init__(self) -> None:
        require(self.attack or not self.penalty, "A penalty needs an attack. Try `method=fgsm`.")

    def init(self, task: Task) -> PyTree:
        return self.penalty.init() if self.penalty else None

    def step(
        self, key: Array, learner: Learner, state: PyTree, batch: Batch, epsilon: Scalar
    ) -> tuple[Learner, PyTree, Statistics]:
        if self.attack is None:
            learner, descent = learner.descend(batch.images, batch.labels)
            return learner, state, descent.statistics

        found = self.attack(derive(key, "attack"), learner.classifier, batch, epsilon)

        def penalty(classifier: Classifier, logits: Array) -> tuple[Array, PyTree]:
            assert self.penalty is not None
            penalty_key = derive(key, "penalty")
            return self.penalty(penalty_key, state, classifier, batch, found, logits, epsilon)

        extra_loss = penalty if self.penalty else None
        learner, descent = learner.descend(batch.images + found.delta, batch.labels, extra_loss)
        return learner, descent.extra, step_statistics(found, descent, batch.labels)
