"""The form that evaluation attacks take, their objectives, and FGSM and PGD in that form.

A search sees one image and never calls the model. It proposes a point, is told the objective and
its gradient there, and proposes the next. So one batch can hold images at different steps of
different restarts, and an image can leave it at the moment that it is broken.
"""

import dataclasses
import enum
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from co_jax._core.losses import cross_entropy, log_odds, logit_of, margin
from co_jax.types import Array


class Objective(enum.IntEnum):
    """What a search maximises. It is traced, so all objectives share one compiled model."""

    CROSS_ENTROPY = 0
    LOG_ODDS = 1
    MARGIN = 2
    TARGETED_RATIO = 3


def targeted_ratio(logits: Array, labels: Array, targets: Array) -> Array:
    """The targeted difference-of-logits ratio (Croce and Hein, 2020).

    (z_target - z_label) / (z₁ - (z₃ + z₄) / 2), with z₁ ≥ z₂ ≥ ... the sorted logits. Below four
    classes it is the numerator alone.
    """
    lead = logit_of(logits, targets) - logit_of(logits, labels)
    if logits.shape[1] < 4:
        return lead
    top = jax.lax.top_k(logits, 4)[0]
    return lead / (top[:, 0] - (top[:, 2] + top[:, 3]) / 2 + 1e-12)


def objective_values(objective: Array, logits: Array, labels: Array, targets: Array) -> Array:
    branches = {
        Objective.CROSS_ENTROPY: lambda z: cross_entropy(z, labels).astype(z.dtype),
        Objective.LOG_ODDS: lambda z: log_odds(z, labels),
        Objective.MARGIN: lambda z: margin(z, labels),
        Objective.TARGETED_RATIO: lambda z: targeted_ratio(z, labels, targets),
    }
    # Without a branch, for which a GPU would wait on the host. The inner `where` keeps the NaN of
    # an objective that is not chosen out of the gradient.
    fixed = jax.lax.stop_gradient(logits)
    values = [branches[each](jnp.where(objective == each, logits, fixed)) for each in Objective]
    return jnp.stack(values)[objective]


class Ball(NamedTuple):
    """The points in [0, 1] that lie within `epsilon` of one image."""

    centre: Array
    epsilon: Array

    def clip(self, point: Array) -> Array:
        near = jnp.clip(point, self.centre - self.epsilon, self.centre + self.epsilon)
        return jnp.clip(near, 0, 1)

    def draw(self, key: Array) -> Array:
        noise = jax.random.uniform(key, self.centre.shape, jnp.float32, -1, 1)
        return self.clip(self.centre + self.epsilon * noise)


class Search(Protocol):
    """A frozen dataclass. Its state is a NamedTuple whose `point` is the next image to try."""

    @property
    def steps(self) -> int:
        """How many points follow the start."""

    @property
    def restarts(self) -> int: ...

    @property
    def objective(self) -> Objective: ...

    @property
    def uses_gradient(self) -> bool: ...

    def start(self, key: Array, ball: Ball) -> Any: ...

    def update(self, state: Any, ball: Ball, step: Array, value: Array, gradient: Any) -> Any:
        """The next state, given the objective at `state.point`, which is point number `step`."""


class Position(NamedTuple):
    point: Array


@dataclasses.dataclass(frozen=True)
class SignSearch:
    """PGD (Madry et al., 2018). One full step from the image itself is FGSM."""

    steps: int = 50
    restarts: int = 10
    step: float = 0.25  # in multiples of epsilon
    random_start: bool = True

    objective = Objective.CROSS_ENTROPY
    uses_gradient = True

    def start(self, key: Array, ball: Ball) -> Position:
        return Position(ball.draw(key) if self.random_start else ball.centre)

    def update(
        self, state: Position, ball: Ball, step: Array, value: Array, gradient: Array
    ) -> Position:
        return Position(ball.clip(state.point + self.step * ball.epsilon * jnp.sign(gradient)))
