"""The training attacks against their formulas, on models whose gradients are known exactly."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from co_jax import attacks
from co_jax.attacks import CORNER, UNIFORM, SignStep, Start
from co_jax.options.presets import METHODS
from co_jax.types import Batch
from tests import tiny

KEY, EPSILON = jax.random.key(1), 0.1
RNG = np.random.default_rng(0)
X = RNG.uniform(-0.2, 1.2, (32, 4, 4, 2)).clip(0, 1).astype(np.float32)
BATCH = Batch(jnp.asarray(X), jnp.zeros(32, int), jnp.arange(32))
# The rival's logit is a bowl around CENTRE, so the gradient's sign at z is that of z - CENTRE.
CENTRE = X + RNG.uniform(-EPSILON, EPSILON, X.shape).astype(np.float32)
ATTACKS = {name: method.attack for name, method in METHODS.items() if method.attack}


def bowl(images):
    rival = jnp.sum((images - CENTRE) ** 2, axis=(1, 2, 3)) - 1
    return jnp.stack([jnp.zeros_like(rival), rival], axis=1)


def sign_at(start):
    return np.sign(X + start - CENTRE)


def box(delta):
    return np.clip(X + delta, 0, 1) - X


def proj(delta):
    return np.clip(delta, -EPSILON, EPSILON)


def run(attack, classifier=bowl, batch=BATCH, epsilon=EPSILON):
    attack = ATTACKS[attack] if isinstance(attack, str) else attack
    return jax.tree.map(np.asarray, attack(KEY, classifier, batch, epsilon))


def deepfool_step(start):
    offset = X + start - CENTRE
    margin = np.sum(offset**2, axis=(1, 2, 3), keepdims=True) - 1
    slope = np.sum(np.abs(2 * offset), axis=(1, 2, 3), keepdims=True)
    return 1.02 * -margin / slope * np.sign(offset)


def magnify(delta):
    lengths = np.sqrt(np.sum(delta**2, axis=(1, 2, 3), keepdims=True))
    return delta / lengths * EPSILON * np.sqrt(32)


def ten_steps(delta):
    for _ in range(10):
        delta = box(proj(delta + 0.2 * EPSILON * sign_at(delta)))
    return delta


FORMULAS = {
    "fgsm": (Start(radius=0), lambda e: EPSILON * sign_at(0)),
    "rs_fgsm": (UNIFORM, lambda e: proj(e + EPSILON * sign_at(e))),
    "rs_fgsm_wo_proj": (UNIFORM, lambda e: e + EPSILON * sign_at(e)),
    "boundary_rs_fgsm": (CORNER, lambda e: proj(e + 1.5 * EPSILON * sign_at(e))),
    "boundary_rs_fgsm_wo_proj": (CORNER, lambda e: e + EPSILON * sign_at(e)),
    "r_fgsm": (Start("corner", 0.5), lambda e: proj(e + EPSILON / 2 * sign_at(e))),
    "magnified_rs_fgsm": (UNIFORM, lambda e: magnify(box(proj(e + EPSILON * sign_at(e))))),
    "df_inf_1": (Start(radius=0), lambda e: proj(deepfool_step(0))),
    "rs_df_inf_1": (UNIFORM, lambda e: proj(e + deepfool_step(e))),
    "pgd": (UNIFORM, ten_steps),
    "noise_ablation": (UNIFORM, lambda e: EPSILON * sign_at(e)),
    "n_fgsm": (Start(radius=2), lambda e: e + EPSILON * sign_at(e)),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_attack_follows_its_formula(name):
    start, formula = FORMULAS[name]
    found = run(name)
    assert_allclose(found.start, start(KEY, BATCH.images, EPSILON), atol=1e-7)
    assert_allclose(found.delta, box(formula(found.start)), atol=1e-6)
    assert_allclose(found.logits, bowl(X + found.start), atol=1e-5)


def test_starts_have_the_stated_distributions():
    grey, black = jnp.full((100, 100), 0.5), jnp.zeros((100, 100))
    uniform, corner = UNIFORM(KEY, grey, 0.1), CORNER(KEY, grey, 0.1)
    assert_allclose(np.quantile(uniform, [0, 0.25, 0.5, 1]), [-0.1, -0.05, 0, 0.1], atol=3e-3)
    assert_allclose(np.abs(corner), 0.1)
    assert abs(corner.mean()) < 3e-3
    assert UNIFORM(KEY, black, 0.1).min() == 0
    assert Start(clip=False)(KEY, black, 0.1).min() < -0.09


def test_diff_rs_fgsm_moves_only_the_gradients_point():
    first = run("rs_fgsm").start
    at = {t: run(attacks.TwoStartStep(UNIFORM, t=t)) for t in (0, 0.3, 1)}
    assert_array_equal(at[0].delta, run("rs_fgsm").delta)
    assert abs(np.corrcoef(first.ravel(), at[1].start.ravel())[0, 1]) < 0.3
    assert_allclose(at[0.3].start, 0.7 * first + 0.3 * at[1].start, atol=1e-7)
    assert_allclose(at[0.3].delta, box(proj(first + EPSILON * sign_at(at[0.3].start))), atol=1e-6)


def test_noise_left_out_of_the_gradient_stays_in_the_sum():
    found = run(attacks.NoiseAblation(UNIFORM, noise_in_gradient=False))
    expected = box(proj(run("rs_fgsm").start + EPSILON * sign_at(0)))
    assert_allclose(found.delta, expected, atol=1e-6)


def test_df_inf_1_never_reads_the_label():
    relabelled = BATCH._replace(labels=jnp.ones(32, int))
    assert_array_equal(run("df_inf_1").delta, run("df_inf_1", batch=relabelled).delta)


@pytest.mark.parametrize(
    ("reduced", "base"),
    [
        (SignStep(step=1.25), "fgsm"),
        (dataclasses.replace(attacks.N_FGSM, start=Start(radius=0)), "fgsm"),
        (dataclasses.replace(attacks.N_FGSM, start=UNIFORM, project=True), "rs_fgsm"),
        (attacks.ZeroGrad(UNIFORM, quantile=0.0), "rs_fgsm"),
        (attacks.PGD(steps=1, step=1), "rs_fgsm"),
    ],
)
def test_reductions(reduced, base):
    assert_allclose(run(reduced).delta, run(base).delta, atol=1e-7)


def test_zero_grad_keeps_the_start_where_the_gradient_is_small():
    found = run("zero_grad")
    size = np.abs(X + found.start - CENTRE)
    small = size < np.quantile(size, 0.35, axis=(1, 2, 3), keepdims=True)
    expected = box(proj(found.start + 2 * EPSILON * ~small * sign_at(found.start)))
    assert_allclose(found.delta, expected, atol=1e-6)


def test_multi_grad_steps_only_where_all_signs_agree():
    one = run(attacks.MultiGrad(step=2, samples=1))
    assert_allclose(one.delta, box(EPSILON * sign_at(one.start)), atol=1e-6)
    signs = [sign_at(UNIFORM(key, BATCH.images, EPSILON)) for key in jax.random.split(KEY, 3)]
    agreed = (signs[0] == signs[1]) & (signs[1] == signs[2])
    assert 0.2 < agreed.mean() < 0.8
    assert_allclose(run("multi_grad").delta, box(EPSILON * agreed * signs[0]), atol=1e-6)


def test_step_size_search_stops_at_the_first_wrong_check():
    def wrong_above_half(images):
        return jnp.concatenate([0.5 - images, images - 0.5], axis=1)

    images = jnp.array([[0.6], [0.45], [0.35], [0.25], [0.0]])
    batch = Batch(images, jnp.zeros(5, int), jnp.arange(5))
    found = run(attacks.Shortened(attacks.FGSM), wrong_above_half, batch, 0.3)
    assert_allclose(found.delta[:, 0], [0, 0.1, 0.2, 0.3, 0.3], atol=1e-6)


def test_step_size_search_is_rs_fgsm_when_nothing_is_fooled():
    assert_array_equal(run("step_size_search").delta, run(SignStep(UNIFORM, step=1.25)).delta)


def test_sora_takes_a_uniform_share_of_the_step_per_pixel():
    found = run(dataclasses.replace(ATTACKS["sora"], clip=False))
    share = (found.delta - found.start) * sign_at(found.start) / (2 * EPSILON)
    assert_allclose(np.quantile(share, [0, 0.25, 0.5, 1]), [0, 0.25, 0.5, 1], atol=0.05)


def test_monitor_pgd_counts_a_mistake_on_the_way():
    def wrong_in_a_band(images):
        rival = jnp.where(jnp.abs(images - 0.55) < 0.01, 1.0, images - 1)
        return jnp.concatenate([jnp.zeros_like(rival), rival], axis=1)

    batch = Batch(jnp.array([[0.5], [0.2]]), jnp.zeros(2, int), jnp.arange(2))
    pgd = attacks.PGD(start=attacks.NO_NOISE)
    assert pgd.is_survived(KEY, wrong_in_a_band, batch, 0.1).tolist() == [False, True]


@pytest.mark.parametrize("attack", dict.fromkeys(ATTACKS.values()), ids=repr)
def test_constant_logits_give_finite_output_from_one_trace(attack):
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def attacked(epsilon):
        return attack(KEY, lambda x: jnp.zeros((len(x), 3)), tiny.batch(), epsilon)

    chex.assert_tree_all_finite([attacked(0.1), attacked(0.2)])
