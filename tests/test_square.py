import jax
import jax.numpy as jnp
import numpy as np
import pytest

from co_jax.evaluation.searches.search import Ball
from co_jax.evaluation.searches.square import Square

EPSILON = 0.125


def grey_ball(shape):
    return Ball(jnp.full(shape, 0.5, jnp.float32), jnp.float32(EPSILON))


def test_the_side_follows_the_published_schedule():
    steps = [0, 10, 11, 51, 201, 501, 1001, 2001, 4001]
    assert [Square().side(step, 32, 32) for step in steps] == [29, 29, 20, 14, 10, 7, 5, 4, 3]


def test_it_starts_from_vertical_stripes():
    point = np.asarray(Square().start(jax.random.key(0), grey_ball((6, 32, 3))).point)
    assert (point == point[0]).all()
    assert set(point.flat) == {0.5 - EPSILON, 0.5 + EPSILON}


def test_each_proposal_changes_one_square_and_all_places_are_reached():
    ball = grey_ball((8, 12, 1))
    point = ball.centre + EPSILON
    keys = jax.random.split(jax.random.key(0), 1000)
    paint = jax.jit(jax.vmap(lambda key: Square().paint(key, point, ball, 300)))
    changed = np.asarray(paint(keys) != point)[..., 0]
    assert (changed.sum(axis=(1, 2)) == 9).all()
    assert (changed.any(axis=1).sum(axis=1) == 3).all()
    assert (changed.any(axis=2).sum(axis=1) == 3).all()
    assert changed.any(axis=0).all()


@pytest.mark.parametrize("shape", [(4, 5, 3), (4, 5), (7,)])
def test_it_finds_the_best_corner_of_a_linear_objective(shape):
    slopes = np.random.default_rng(0).choice([-1.0, 1.0], shape).astype(np.float32)
    search, ball = Square(), grey_ball(shape)

    def step(state, number):
        return search.update(state, ball, number, jnp.sum(slopes * state.point), None), None

    final, _ = jax.lax.scan(step, search.start(jax.random.key(0), ball), np.arange(5000))
    np.testing.assert_array_equal(final.best_point, 0.5 + EPSILON * slopes)
