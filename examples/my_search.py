"""An attack of your own for the evaluation: the momentum iterative method (Dong et al. 2018).

python -m experiments.evaluate --workdir=runs/NAME --attacks=pgd_20,examples/my_search.py:search
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp

from co_jax.evaluation.searches import Ball, Objective
from co_jax.types import Array


class State(NamedTuple):
    point: Array  # the next image to try
    momentum: Array


@dataclass(frozen=True)
class Momentum:
    steps: int = 20
    restarts: int = 1

    objective = Objective.CROSS_ENTROPY
    uses_gradient = True

    def start(self, key: Array, ball: Ball) -> State:
        return State(ball.centre, jnp.zeros_like(ball.centre))

    def update(self, state: State, ball: Ball, step: Array, value: Array, gradient: Array) -> State:
        momentum = state.momentum + gradient / (jnp.abs(gradient).sum() + 1e-30)
        move = ball.epsilon / self.steps * ball.steepest(momentum)
        return State(ball.clip(state.point + move), momentum)


search = Momentum()
