import jax
import jax.numpy as jnp
import numpy as np
import pytest

from co_jax.evaluation.searches.apgd import APGD, review_windows
from co_jax.evaluation.searches.search import Ball, targeted_ratio
from co_jax.ops.losses import cross_entropy, log_odds


def test_the_step_is_reviewed_at_the_published_iterations():
    assert np.flatnonzero(review_windows(100)).tolist() == [22, 41, 57, 70, 80, 87, 93, 99]


def test_log_odds_is_the_cross_entropy_without_its_saturation():
    logits, labels = np.random.default_rng(0).normal(size=(8, 5)), np.arange(8) % 5
    expected = cross_entropy(logits, labels)
    np.testing.assert_allclose(jax.nn.softplus(log_odds(logits, labels)), expected, rtol=1e-5)
    slope = jax.grad(lambda z: log_odds(z, np.array([0])).sum())(jnp.array([[200.0, 0.0]]))
    np.testing.assert_array_equal(slope, [[-1, 1]])


@pytest.mark.parametrize(
    ("logits", "expected"), [([5, 1, 4, 2, 0], (2 - 5) / (5 - 1.5)), ([5, 1, 4], 4 - 5)]
)
def test_the_targeted_objective_is_a_ratio_and_below_four_classes_a_margin(logits, expected):
    target = np.array([len(logits) - 2 if len(logits) > 3 else 2])
    value = targeted_ratio(np.float32([logits]), np.array([0]), target)
    np.testing.assert_allclose(value, [expected], rtol=1e-6)


def trajectory(objective, centre, epsilon):
    search, ball = APGD(), Ball(centre, jnp.float32(epsilon))

    def step(state, number):
        value, gradient = jax.value_and_grad(objective)(state.point)
        return search.update(state, ball, number, value, gradient), state.point

    return np.asarray(jax.lax.scan(step, search.start(jax.random.key(0), ball), np.arange(101))[1])


def test_it_closes_in_on_a_peak_inside_the_ball():
    peak = np.float32([0.43, 0.55, 0.61])
    points = trajectory(lambda x: -jnp.sum((x - peak) ** 2), np.full(3, 0.5, np.float32), 0.2)
    assert np.abs(points - peak).max(axis=1).min() < 0.2 / 32


def test_its_points_are_those_of_pyautoattack(torch):
    peer = pytest.importorskip("pyautoattack.autopgd_base", reason="needs pyautoattack")
    rng = np.random.default_rng(0)
    centre, peak = rng.uniform(0.3, 0.7, (2, 24)).astype(np.float32)

    def logits(points, stack):
        distance = ((points.reshape(1, -1) - stack([peak])) ** 2).sum()
        return distance + 1, 0 * distance

    ours = trajectory(
        lambda x: log_odds(jnp.stack(logits(x, np.array))[None], np.array([0]))[0], centre, 0.25
    )
    theirs = []

    def model(points):
        theirs.append(points.detach().numpy().flatten())
        return torch.stack(logits(points, lambda x: torch.tensor(np.array(x))))[None]

    attack, image = peer.APGDAttack(model, eps=0.25, n_iter=100), torch.tensor(centre)[None]
    attack.init_hyperparam(image)
    attack.attack_single_run(image, torch.tensor([0]), x_init=torch.tensor(ours[:1]))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
