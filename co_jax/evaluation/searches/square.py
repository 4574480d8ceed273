"""The Square attack (Andriushchenko et al., 2020, arXiv 1912.00049), in L∞ and in L2."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from co_jax.evaluation.searches.search import Ball, Objective
from co_jax.types import Array

# The square's area is halved after each of these steps.
HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
TILES = 5  # down the first perturbation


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


def _lengths(values: Array) -> Array:
    """Of each channel."""
    return jnp.sqrt(jnp.sum(values**2, axis=(0, 1)))


def _unit(values: Array) -> Array:
    return values / jnp.maximum(_lengths(values), 1e-12)


def two_bumps(down: Array, across: Array, side: Array | int, largest: int) -> Array:
    """At these offsets into a square: a bump in its upper half, and its negative in the lower.

    A bump is a stack of ever wider rectangles, of which the k-th is 1/k² high. Each half has
    length 1. Outside the square it is 0.
    """
    stacks = jnp.asarray(np.cumsum([0, *(1 / np.arange(1, largest + 2) ** 2)]), jnp.float32)

    def bump(first: Array | int, height: Array | int) -> Array:
        row = down - first
        inside = (row >= 0) & (row < height) & (across >= 0) & (across < side)
        top = stacks[jnp.maximum(height, side) // 2 + 1]
        # The stack grows with the distance, so the farther of the two decides.
        rings = (stacks[jnp.abs(each)] for each in (row - height // 2, across - side // 2))
        return _unit(jnp.where(inside, top - jnp.maximum(*rings), 0))

    return bump(0, side // 2) - bump(side // 2, side - side // 2)


@dataclasses.dataclass(frozen=True)
class SquareL2(Square):
    """Each step moves the perturbation's weight from one square to a pair of bumps in another."""

    def side(self, step: Array, height: int, width: int) -> Array:
        odd = jnp.maximum(super().side(step, height, width).astype(int), 3) | 1
        return jnp.minimum(odd, min(height, width))

    def first_delta(self, key: Array, ball: Ball, shape: tuple[int, ...]) -> Array:
        height, width, channels = shape
        side = min(max(height // TILES, 1), width)
        grid, places = (height // side, width // side), jnp.arange(side)
        tile = two_bumps(places[:, None], places[None, :], side, side)
        turn_key, sign_key = jax.random.split(key)
        tiles = jnp.where(jax.random.bernoulli(turn_key, shape=(*grid, 1, 1)), tile, tile.T)
        signs = jax.random.rademacher(sign_key, (*grid, channels), jnp.float32)
        tiled = jnp.einsum("ijhw,ijc->ihjwc", tiles, signs).reshape(grid[0] * side, -1, channels)
        margins = [(size % side // 2, size % side - size % side // 2) for size in (height, width)]
        return ball.epsilon * ball.steepest(jnp.pad(tiled, [*margins, (0, 0)]))

    def paint(self, key: Array, point: Array, ball: Ball, step: Array) -> Array:
        delta = jnp.atleast_3d(point - ball.centre)
        height, width, channels = delta.shape
        side = self.side(step, height, width)
        draws = jax.random.uniform(key, (5 + channels,), jnp.float32)

        def window(top: Array, left: Array) -> tuple[Array, Array, Array]:
            down = jnp.arange(height)[:, None] - (top * (height - side + 1)).astype(int)
            across = jnp.arange(width)[None, :] - (left * (width - side + 1)).astype(int)
            inside = (down >= 0) & (down < side) & (across >= 0) & (across < side)
            return down, across, inside[..., None]

        (down, across, taker), (*_, giver) = window(*draws[:2]), window(*draws[2:4])
        largest = min(height, width)
        upright, turned = (two_bumps(*at, side, largest) for at in [(down, across), (across, down)])
        bumps = _unit(jnp.where(draws[4] < 0.5, upright, turned))[..., None]
        shape = _unit(jnp.where(draws[5:] < 0.5, -bumps, bumps) + _unit(taker * delta))
        unused = jnp.maximum(ball.epsilon**2 - jnp.sum(delta**2), 0) / channels
        weight = jnp.sqrt(unused + _lengths((taker | giver) * delta) ** 2)
        delta = jnp.where(taker, weight * shape, jnp.where(giver, 0, delta)).reshape(point.shape)
        # The paper does this once. The second time spends what the pixel range cut from the first.
        for _ in range(2):
            point = ball.clip(ball.centre + ball.epsilon * ball.steepest(delta))
            delta = point - ball.centre
        return point


SQUARES = {"linf": Square(), "l2": SquareL2()}
