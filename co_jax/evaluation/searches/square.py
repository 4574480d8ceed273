"""The Square attack in L∞ (Andriushchenko et al., 2020, arXiv 1912.00049)."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from co_jax.evaluation.searches.search import Ball, Objective
from co_jax.types import Array

# The square's area is halved after each of these steps.
HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


class SquareState(NamedTuple):
    point: Array
    best_point: Array
    best_value: Array
    key_data: Array


@dataclasses.dataclass(frozen=True)
class Square:
    """A random search among the ball's corners that reads logits only.

    It starts from vertical stripes. Each step paints one square with ±ε per channel, and the
    change is kept unless it lowers the margin. The defaults are those of AutoAttack.
    """

    steps: int = 5000
    restarts: int = 1
    first_area: float = 0.8  # as a share of the image

    objective = Objective.MARGIN
    uses_gradient = False

    def side(self, step: Array, height: int, width: int) -> Array:
        area = self.first_area * height * width * 0.5 ** jnp.sum(step > jnp.array(HALVINGS))
        return jnp.clip(jnp.round(jnp.sqrt(area)), 1, min(height, width))

    def start(self, key: Array, ball: Ball) -> SquareState:
        first_key, walk_key = jax.random.split(key)
        delta = self.first_delta(first_key, ball, jnp.atleast_3d(ball.centre).shape)
        point = ball.clip(ball.centre + delta.reshape(ball.centre.shape))
        return SquareState(point, point, jnp.float32(-jnp.inf), jax.random.key_data(walk_key))

    def first_delta(self, key: Array, ball: Ball, shape: tuple[int, ...]) -> Array:
        stripes = jax.random.rademacher(key, shape[1:], jnp.float32)
        return ball.epsilon * jnp.broadcast_to(stripes, shape)

    def update(
        self, state: SquareState, ball: Ball, step: Array, value: Array, gradient: None
    ) -> SquareState:
        # Ties move too, so that the search crosses the plateaus of a model with rounded outputs.
        kept = value >= state.best_value
        best_point = jnp.where(kept, state.point, state.best_point)
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key_data), step)
        point = self.paint(key, best_point, ball, step)
        return SquareState(
            point, best_point, jnp.where(kept, value, state.best_value), state.key_data
        )

    def paint(self, key: Array, point: Array, ball: Ball, step: Array) -> Array:
        canvas = jnp.atleast_3d(point)
        ball = dataclasses.replace(ball, centre=ball.centre.reshape(canvas.shape))
        height, width, channels = canvas.shape
        side = self.side(step, height, width)
        draws = jax.random.uniform(key, (2 + channels,), jnp.float32)

        def span(size: int, draw: Array) -> Array:
            offsets = jnp.arange(size) - jnp.floor(draw * (size - side + 1))
            return (offsets >= 0) & (offsets < side)

        square = span(height, draws[0])[:, None, None] & span(width, draws[1])[None, :, None]
        colour = jnp.where(draws[2:] < 0.5, -ball.epsilon, ball.epsilon)
        # A colour that is already there would waste the query, so take its opposite.
        changes = jnp.any(square & (ball.clip(ball.centre + colour) != canvas))
        painted = ball.clip(ball.centre + jnp.where(changes, colour, -colour))
        return jnp.where(square, painted, canvas).reshape(point.shape)
