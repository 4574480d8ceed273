"""Targeted FAB, the fast adaptive boundary attack (Croce and Hein, 2020, arXiv 1907.02044)."""

import dataclasses

import jax
import jax.numpy as jnp

from co_jax.evaluation.searches.search import Ball, Objective, Pass, Position
from co_jax.types import Array

NEWTON_STEPS = 10


def onto_plane(ball: Ball, point: Array, gradient: Array, rise: Array) -> Array:
    """The shortest step from `point`, within [0, 1], that adds `rise` to a linear function.

    In both norms it is the steepest direction, scaled, with each pixel stopped at the end of its
    range. Its rise is concave and piecewise linear in the scale, so Newton's method climbs to the
    answer from below, and needs no sorting. If there is none, all pixels go as far as they can.
    """
    way = jnp.sign(rise) * ball.steepest(gradient)
    # Each pixel's rise for a unit of scale, and the scale at which it stops.
    rates = jnp.abs(gradient * way)
    stops = jnp.where(way > 0, 1 - point, point) / jnp.maximum(jnp.abs(way), 1e-30)

    def closer(_: int, scale: Array) -> Array:
        gained = jnp.sum(rates * jnp.minimum(scale, stops))
        rate = jnp.sum(jnp.where(scale < stops, rates, 0))
        return scale + jnp.where(rate > 0, (jnp.abs(rise) - gained) / rate, 0)

    scale = jax.lax.fori_loop(0, NEWTON_STEPS, closer, jnp.float32(0))
    return jnp.clip(jnp.nan_to_num(scale) * way, -point, 1 - point)


@dataclasses.dataclass(frozen=True)
class FAB:
    """Steps onto the linearised boundary with a rival, leaning towards the image.

    Restart r aims at the clean image's r-th likeliest rival. It seeks the nearest wrong point
    wherever that is, and breaks the image if it finds one in the ball. Each iteration is two
    points: one for the gradient, and one to see whether the step crossed a boundary.
    """

    iterations: int = 100
    restarts: int = 9
    most_lean: float = 0.1
    overshoot: float = 1.05
    retreat: float = 0.9  # a wrong point is drawn back to this share of its distance

    objective = Objective.TARGETED_LEAD
    uses_gradient = True
    cycle = (Pass(Objective.TARGETED_LEAD, True), Pass(Objective.MARGIN, False))
    leaves_ball = True
    norms = ("linf", "l2")  # those in which `onto_plane` is the shortest step

    @property
    def steps(self) -> int:
        return 2 * self.iterations - 1

    def start(self, key: Array, ball: Ball) -> Position:
        return Position(ball.centre)

    def update(
        self, state: Position, ball: Ball, step: Array, value: Array, gradient: Array | None
    ) -> Position:
        point, image = state.point, ball.centre
        if gradient is None:
            drawn_back = jnp.clip(image + self.retreat * (point - image), 0, 1)
            return Position(jnp.where(value > 0, drawn_back, point))
        point, image, gradient = point.ravel(), image.ravel(), gradient.ravel()
        from_point = onto_plane(ball, point, gradient, -value)
        from_image = onto_plane(ball, image, gradient, jnp.sum(gradient * (point - image)) - value)
        near, far = (jnp.maximum(ball.size(each), 1e-8) for each in (from_point, from_image))
        lean = jnp.minimum(near / (near + far), self.most_lean)
        moved = (1 - lean) * (point + self.overshoot * from_point)
        moved += lean * (image + self.overshoot * from_image)
        moved = jnp.clip(jnp.where(jnp.isnan(moved), image, moved), 0, 1)
        return Position(moved.reshape(state.point.shape))
