"""Auto-PGD (Croce and Hein, 2020, arXiv 2003.01690)."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from co_jax.evaluation.searches.search import Ball, Objective
from co_jax.types import Array

STEP_WEIGHT = 0.75  # the rest of each move is momentum
RISING_SHARE = 0.75  # a step size stays only if more than this share of its steps gained


def review_windows(steps: int) -> np.ndarray:
    """For each step, the length of the window that ends there, or 0 if none does.

    The first takes 22% of the steps, and each later one 3% fewer, down to 6%.
    """
    window, shrink, shortest = (max(steps * percent // 100, 1) for percent in (22, 3, 6))
    windows = np.zeros(steps + 1, np.int32)
    end = window
    while end <= steps:
        windows[end] = window
        window = max(window - shrink, shortest)
        end += window
    return windows


class Ascent(NamedTuple):
    point: Array
    previous_point: Array
    previous_value: Array
    best_point: Array
    best_value: Array
    best_gradient: Array
    step_size: Array
    rises: Array  # steps of this window that raised the objective
    value_to_beat: Array  # by the end of this window


@dataclasses.dataclass(frozen=True)
class APGD:
    """Steepest steps with momentum, of 2ε at first.

    When a window of steps stalls, the step is halved and the search returns to its best point.
    With `Objective.TARGETED_RATIO`, restart r aims at the clean image's r-th likeliest rival.
    """

    objective: Objective = Objective.LOG_ODDS
    steps: int = 100
    restarts: int = 1

    uses_gradient = True

    def start(self, key: Array, ball: Ball) -> Ascent:
        point = ball.draw(key)
        return Ascent(
            point=point,
            previous_point=point,
            previous_value=jnp.float32(jnp.inf),
            best_point=point,
            best_value=jnp.float32(-jnp.inf),
            best_gradient=jnp.zeros_like(point),
            step_size=2 * ball.epsilon,
            rises=jnp.int32(0),
            value_to_beat=jnp.float32(-jnp.inf),
        )

    def update(
        self, state: Ascent, ball: Ball, step: Array, value: Array, gradient: Array
    ) -> Ascent:
        improved = value > state.best_value
        best_point = jnp.where(improved, state.point, state.best_point)
        best_value = jnp.where(improved, value, state.best_value)
        best_gradient = jnp.where(improved, gradient, state.best_gradient)
        rises = state.rises + (value > state.previous_value)

        window = jnp.asarray(review_windows(self.steps))[step]
        review = window > 0
        stalled = review & ((rises <= RISING_SHARE * window) | (best_value <= state.value_to_beat))
        step_size = jnp.where(stalled, state.step_size / 2, state.step_size)
        point = jnp.where(stalled, best_point, state.point)
        gradient = jnp.where(stalled, best_gradient, gradient)
        # A step size that has just been halved need not set a record in its first window.
        value_to_beat = jnp.where(stalled, -jnp.inf, best_value)

        move = ball.clip(point + step_size * ball.steepest(gradient)) - point
        weight = jnp.where(step == 0, 1.0, STEP_WEIGHT)
        return Ascent(
            point=ball.clip(point + weight * move + (1 - weight) * (point - state.previous_point)),
            previous_point=point,
            previous_value=value,
            best_point=best_point,
            best_value=best_value,
            best_gradient=best_gradient,
            step_size=step_size,
            rises=jnp.where(review, 0, rises),
            value_to_beat=jnp.where(review, value_to_beat, state.value_to_beat),
        )
