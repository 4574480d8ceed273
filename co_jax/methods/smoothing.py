"""ConvergeSmooth: keeps the loss from jumping between epochs (Zhao et al. 2023)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp

from co_jax.attacks import RS_FGSM_WO_PROJ
from co_jax.errors import require_fraction
from co_jax.learner import Learner
from co_jax.methods.adversarial import step_statistics
from co_jax.methods.guided import smoothed_loss
from co_jax.ops.keys import derive
from co_jax.optimizers import Optimizer
from co_jax.types import Array, Attack, Batch, Classifier, Scalar, Statistics, Task


class LossHistory(NamedTuple):
    before: Array  # the last epoch's mean, or 0 if there was none
    total: Array
    batches: Array
    epoch: Array  # of `total`


def jumps(learner: Learner) -> list[int]:
    """The epochs at which the loss should move: the run's ends, and each drop of the rate."""
    schedule = learner.optimizer.schedule if isinstance(learner.optimizer, Optimizer) else None
    drops = schedule.at if schedule and schedule.between == "constant" else ()
    return [round(share * learner.epochs) for share in (0, *drops, 1)]


@dataclass(frozen=True)
class ConvergeSmooth:
    """L(f(x + δ)) + w sign(l - m) l, while |l - m| is above `tolerance`.

    l is the batch's loss at the attack's start, and m its mean over the last epoch.
    """

    attack: Attack = RS_FGSM_WO_PROJ
    weight: float = 1.0
    tolerance: float = 0.03
    true_class_target: float = 0.6
    pause: int = 1  # epochs on either side of a jump, in which the term is off

    def __post_init__(self) -> None:
        require_fraction(self, "true_class_target")

    def init(self, task: Task) -> LossHistory:
        return LossHistory(jnp.zeros(()), jnp.zeros(()), jnp.zeros(()), jnp.int32(-1))

    def step(
        self, key: Array, learner: Learner, state: LossHistory, batch: Batch, epsilon: Scalar
    ) -> tuple[Learner, LossHistory, Statistics]:
        before, total, batches, epoch = state
        goes_on = epoch == learner.epoch
        before = jnp.where(goes_on, before, total / jnp.maximum(batches, 1))
        found = self.attack(derive(key, "attack"), learner.classifier, batch, epsilon)
        loss = smoothed_loss(batch.labels, self.true_class_target)
        now = jnp.mean(loss(found.logits))
        is_calm = jnp.all(jnp.abs(learner.epoch - jnp.array(jumps(learner))) > self.pause)
        is_on = is_calm & (before > 0) & (jnp.abs(now - before) > self.tolerance)
        pull = self.weight * is_on * jnp.sign(now - before)

        def penalty(classifier: Classifier, _: Array) -> tuple[Array, None]:
            return pull * jnp.mean(loss(classifier(batch.images + found.start))), None

        state = LossHistory(before, goes_on * total + now, goes_on * batches + 1, learner.epoch)
        shown = batch.images + found.delta
        learner, descent = learner.descend(shown, batch.labels, penalty, loss=loss)
        return (
            learner,
            state,
            step_statistics(found, descent, batch.labels) | {"smoothed_share": is_on},
        )
