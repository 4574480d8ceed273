"""Single steps until robustness drops, then PGD for a while, after Li et al. (2020)."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from co_jax.attacks import PGD, UNIFORM, SignStep
from co_jax.errors import require, require_positive
from co_jax.learner import Learner
from co_jax.methods.adversarial import step_statistics
from co_jax.norms import ALL_NORMS
from co_jax.ops.keys import derive
from co_jax.types import Array, Attack, Batch, Scalar, Statistics, Task


class Watch(NamedTuple):
    held_out: Batch
    best_accuracy: Array
    recovering: Array


@dataclass(frozen=True)
class SwitchToPGD:
    """Every `every` updates, measures PGD accuracy on held-out training images.

    While that is more than `drop` below its best so far, training uses PGD.
    """

    attack: Attack = SignStep(UNIFORM, step=1.25)
    pgd: PGD = PGD()
    every: int = 20
    drop: float = 0.1
    examples: int = 128

    norms = ALL_NORMS

    def __post_init__(self) -> None:
        require_positive(self, "every", "examples")

    def init(self, task: Task) -> Watch:
        require(
            task.held_out is not None,
            "This method steers training by held-out images, which must not be test images. "
            "Pass `validation=1000`.",
        )
        held_out = jax.tree.map(lambda values: values[: self.examples], task.held_out)
        return Watch(held_out, jnp.zeros(()), jnp.zeros((), bool))

    def branch_shares(self, means: Mapping[str, float]) -> tuple[float, ...]:
        return 1 / self.every, means["pgd_share"]

    def step(
        self, key: Array, learner: Learner, state: Watch, batch: Batch, epsilon: Scalar
    ) -> tuple[Learner, Watch, Statistics]:
        def check() -> Watch:
            check_key = derive(key, "check")
            survived = self.pgd.is_survived(check_key, learner.classifier, state.held_out, epsilon)
            now, best = jnp.mean(survived), state.best_accuracy
            return Watch(state.held_out, jnp.maximum(now, best), best - now > self.drop)

        state = jax.lax.cond(learner.step % self.every == 0, check, lambda: state)
        arguments = (derive(key, "attack"), learner.classifier, batch, epsilon)
        found = jax.lax.cond(
            state.recovering,
            functools.partial(self.pgd, *arguments),
            functools.partial(self.attack, *arguments),
        )
        learner, descent = learner.descend(batch.images + found.delta, batch.labels)
        return (
            learner,
            state,
            step_statistics(found, descent, batch.labels) | {"pgd_share": state.recovering},
        )
