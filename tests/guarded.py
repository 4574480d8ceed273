"""A tiny guarded run in which the guard steps in, steps out and goes back."""

import dataclasses

import jax
import jax.numpy as jnp

from co_jax.attacks import FGSM
from co_jax.methods import Adversarial
from tests import tiny


@dataclasses.dataclass(frozen=True)
class Wrecker:
    """FGSM whose state counts its steps. It wipes the weights in the three steps from `at`."""

    attack = FGSM
    at: int = 16

    def init(self, task):
        return jnp.int32(0)

    def step(self, key, learner, state, batch, epsilon):
        is_due = (learner.step >= self.at) & (learner.step < self.at + 3)
        learner, _, statistics = Adversarial(FGSM).step(key, learner, None, batch, epsilon)
        wiped = jax.tree.map(lambda leaf: jnp.where(is_due, 0, leaf), learner.variables)
        return learner.replace(variables=wiped), state + 1, statistics | {"radius": epsilon}


METHOD = Wrecker()
SETTINGS = ("guard.every=3", "guard.hold=2", "guard.threshold=0.97", "guard.patience=1")
SETTINGS += ("augmentation.padding=0",)


def config(*overrides):
    """Eight epochs of four batches."""
    fields = {"epochs": 8, "epsilon": 0.1, "guard": True}
    return tiny.config("tests.guarded:METHOD", *SETTINGS, *overrides, **fields)
