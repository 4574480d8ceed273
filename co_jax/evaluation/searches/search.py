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
from flax import struct

from co_jax.attacks import PGD
from co_jax.norms import NORMS, NormName
from co_jax.ops.losses import cross_entropy, highest, log_odds, logit_of, margin
from co_jax.types import Array


class Objective(enum.IntEnum):
    """What a search maximises: `CROSS_ENTROPY`, `LOG_ODDS`, `MARGIN`, or a targeted one.

    With `TARGETED_RATIO` or `TARGETED_LEAD`, restart r aims at the r-th likeliest rival. The
    objective is traced, so all share one compiled model.
    """

    CROSS_ENTROPY = 0
    LOG_ODDS = 1
    MARGIN = 2
    TARGETED_RATIO = 3
    TARGETED_LEAD = 4


class Pass(NamedTuple):
    """What a search asks of the model at one point."""

    objective: Objective
    uses_gradient: bool


def targeted_lead(logits: Array, labels: Array, targets: Array) -> Array:
    return logit_of(logits, targets) - logit_of(logits, labels)


def targeted_ratio(logits: Array, labels: Array, targets: Array) -> Array:
    """The targeted difference-of-logits ratio (Croce and Hein, 2020).

    (z_target - z_label) / (z₁ - (z₃ + z₄) / 2), with z₁ ≥ z₂ ≥ ... the sorted logits. Below four
    classes that are not masked, it is the numerator alone.
    """
    lead = targeted_lead(logits, labels, targets)
    if logits.shape[1] < 4:
        return lead
    first, _, third, fourth = highest(logits, 4)
    spread = first - (third + fourth) / 2 + 1e-12
    # A mask is -inf, or the lowest float, by which the gradient would round to zero.
    is_masked = jnp.maximum(spread, -lead) > 1e15
    return lead / jnp.where(is_masked, 1, spread)


def objective_values(objective: Array, logits: Array, labels: Array, targets: Array) -> Array:
    branches = {
        Objective.CROSS_ENTROPY: lambda z: cross_entropy(z, labels).astype(z.dtype),
        Objective.LOG_ODDS: lambda z: log_odds(z, labels),
        Objective.MARGIN: lambda z: margin(z, labels),
        Objective.TARGETED_RATIO: lambda z: targeted_ratio(z, labels, targets),
        Objective.TARGETED_LEAD: lambda z: targeted_lead(z, labels, targets),
    }
    # Without a branch, for which a GPU would wait on the host. The inner `where` keeps the NaN of
    # an objective that is not chosen out of the gradient.
    fixed = jax.lax.stop_gradient(logits)
    values = [branches[each](jnp.where(objective == each, logits, fixed)) for each in Objective]
    return jnp.stack(values)[objective]


@struct.dataclass
class Ball:
    """The points in [0, 1] that lie within `epsilon` of one image.

    Attributes:
        centre: The image.
        epsilon: The radius.
        norm: `linf` or `l2`.
    """

    centre: Array
    epsilon: Array
    norm: NormName = struct.field(pytree_node=False, default="linf")

    def clip(self, point: Array) -> Array:
        """Brings a point into the ball, and into [0, 1].

        Args:
            point: Of the image's shape.
        """
        return jnp.clip(
            NORMS[self.norm].clip(point[None], self.centre[None], self.epsilon)[0], 0, 1
        )

    def draw(self, key: Array) -> Array:
        """A uniformly random point. In L2 it is on the rim, where nearly all the volume is.

        Args:
            key: A JAX random key.
        """
        noise = NORMS[self.norm].by_volume(key, self.centre[None])[0]
        return self.clip(self.centre + self.epsilon * noise)

    def steepest(self, gradient: Array) -> Array:
        """The best step of size 1: the gradient's sign in L∞, and its direction in L2.

        Args:
            gradient: Of the image's shape.
        """
        return NORMS[self.norm].steepest(gradient[None])[0]

    def size(self, delta: Array) -> Array:
        """A perturbation's norm.

        Args:
            delta: Of the image's shape.
        """
        return NORMS[self.norm].size(delta[None])[0]


@struct.dataclass
class Radius:
    epsilon: Array
    norm: NormName = struct.field(pytree_node=False)

    def around(self, image: Array) -> Ball:
        return Ball(image, self.epsilon, self.norm)


class Search(Protocol):
    """A frozen dataclass. Its state is a NamedTuple whose `point` is the next image to try.

    It has `steps`, `restarts`, an `objective`, and `uses_gradient`. `start(key, ball)` gives the
    first state, and `update(state, ball, step, value, gradient)` each next one.
    """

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


def cycle_of(search: Search) -> tuple[Pass, ...]:
    """The passes that it makes in turn. Most make only one kind."""
    return getattr(search, "cycle", (Pass(search.objective, search.uses_gradient),))


def leaves_ball(search: Search) -> bool:
    """Whether it may try points outside, which then break nothing."""
    return getattr(search, "leaves_ball", False)


class Position(NamedTuple):
    """The state of a search that remembers nothing but its point."""

    point: Array


@dataclasses.dataclass(frozen=True)
class SignSearch:
    """PGD (Madry et al., 2018). One full step from the image itself is FGSM."""

    steps: int = 50
    restarts: int = 10
    step: float = 0.25  # in multiples of epsilon
    random_start: bool = True
    objective: Objective = Objective.CROSS_ENTROPY

    uses_gradient = True

    def start(self, key: Array, ball: Ball) -> Position:
        return Position(ball.draw(key) if self.random_start else ball.centre)

    def update(
        self, state: Position, ball: Ball, step: Array, value: Array, gradient: Array
    ) -> Position:
        image, pgd = ball.centre[None], PGD(step=self.step, threat_norm=ball.norm)
        delta = pgd.advance(state.point - image, gradient[None], image, ball.epsilon)
        return Position(ball.clip((image + delta)[0]))  # as the sum may round out of the ball
