"""A model that masks classes with -inf is, to every attack and loss, the model without them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from scipy.spatial.distance import jensenshannon

import co_jax
from co_jax.attacks.deepfool import DeepFool
from co_jax.attacks.linearized import DeepFoolStep
from co_jax.data import Dataset
from co_jax.errors import UserError
from co_jax.geometry.grids import classes_on_grid
from co_jax.methods.guided import smoothed_loss
from co_jax.methods.universal import jensen_shannon, randomly_smoothed
from co_jax.ops.losses import cross_entropy, divergence, log_odds, margin
from co_jax.options.presets import METHODS
from co_jax.types import Batch
from tests import tiny
from tests.linear_models import linear_model, worst_l2_margins, worst_margins

RNG = np.random.default_rng(0)
WEIGHTS = RNG.normal(size=(12, 9)).astype(np.float32)
IMAGES = RNG.uniform(0.3, 0.7, (16, 2, 2, 3)).astype(np.float32)
TWO, THREE, FIVE = [2, 7], [1, 4, 7], [1, 2, 4, 6, 7]
RADII = {"linf": 0.03, "l2": 0.08}


def bias_keeping(kept, mask=-np.inf):
    return np.where(np.isin(np.arange(9), kept), -WEIGHTS.sum(axis=0) / 2, mask).astype(np.float32)


def closed_form(kept, norm):
    """Images, labels, and which are robust. FAB overshoots, so none is at the very boundary."""
    weights, bias = WEIGHTS[:, kept], bias_keeping(kept)[kept]
    places = (IMAGES.reshape(16, -1) @ weights + bias).argmax(axis=1)
    worst = worst_margins if norm == "linf" else worst_l2_margins
    margins = worst(weights, bias, IMAGES, places, RADII[norm])
    clear = np.resize(np.flatnonzero(np.abs(margins) > 0.01), 16)
    assert 2 < np.sum(margins[clear] > 0) < 14
    return IMAGES[clear], np.array(kept)[places[clear]], margins[clear] > 0


def survivors(model, images, labels, norm, attack):
    options = {"transfer_from": model} if attack == "transfer" else {}
    options |= {"norm": norm, "attacks": [attack], "progress": False}
    result = co_jax.evaluate(model, images, labels, RADII[norm], **options)
    assert not {"nan_gradients", "nan_logits", "zero_gradients"} & set(result.warnings)
    return result.robust


@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize("attack", ["fgsm", "pgd_20", "cw_20", "apgd_ce", "square", "transfer"])
def test_with_one_rival_every_untargeted_attack_is_exact(attack, norm):
    images, labels, robust = closed_form(TWO, norm)
    if (attack, norm) == ("square", "l2"):  # its bumps cannot take the best direction
        smaller = linear_model(WEIGHTS[:, TWO], bias_keeping(TWO)[TWO])
        robust = survivors(smaller, images, labels == 7, norm, attack)
        assert not robust.all()
    model = linear_model(WEIGHTS, bias_keeping(TWO))
    assert_array_equal(survivors(model, images, labels, norm, attack), robust)


@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize("attack", ["apgd_t", "fab_t"])
@pytest.mark.parametrize("mask", [-np.inf, np.finfo(np.float32).min])
@pytest.mark.parametrize("kept", [THREE, FIVE])
def test_targeted_attacks_are_exact(kept, mask, attack, norm):
    images, labels, robust = closed_form(kept, norm)
    model = linear_model(WEIGHTS, bias_keeping(kept, mask))
    assert_array_equal(survivors(model, images, labels, norm, attack), robust)


@pytest.mark.parametrize(("attack", "kept"), [("pgd_20", TWO), ("apgd_t", THREE), ("fab_t", FIVE)])
def test_a_pytorch_module_that_masks(torch, attack, kept):
    class Masked(torch.nn.Module):
        def forward(self, images):
            logits = (images.permute(0, 2, 3, 1).flatten(1) - 0.5) @ torch.tensor(WEIGHTS)
            return logits.masked_fill(torch.tensor(np.isinf(bias_keeping(kept))), -torch.inf)

    images, labels, robust = closed_form(kept, "linf")
    assert_array_equal(survivors(Masked(), images, labels, "linf", attack), robust)


def test_a_mask_hides_no_dependence_on_the_batch():
    def model(images):
        return linear_model(WEIGHTS, bias_keeping(TWO, -1e9))(images - images.mean(axis=0))

    with pytest.raises(UserError, match="other images in its batch"):
        co_jax.evaluate(model, IMAGES, np.full(16, 2), 0.03, attacks=["fgsm"], progress=False)


@pytest.mark.parametrize("rivals", [1, 4])
def test_deepfool_steps_to_the_boundary(rivals):
    bias, slope = bias_keeping(TWO), WEIGHTS[:, 2] - WEIGHTS[:, 7]
    found = DeepFool(rivals=rivals, overshoot=0)(linear_model(WEIGHTS, bias), IMAGES)
    distances = np.abs(IMAGES.reshape(16, -1) @ slope + bias[2] - bias[7]) / np.linalg.norm(slope)
    assert found.converged.all()
    assert_allclose(np.linalg.norm(found.delta.reshape(16, -1), axis=1), distances, atol=2e-4)


def test_deepfools_step_stays_put_with_no_rival():
    model = linear_model(WEIGHTS * (np.arange(12) > 0)[:, None], bias_keeping([4]))
    found = DeepFoolStep()(jax.random.key(0), model, Batch(IMAGES, np.full(16, 4), None), 0.1)
    assert_allclose(found.delta, 0, atol=1e-7)


def test_a_section_shows_the_unmasked_classes():
    def logits_at(rows, columns):
        return np.stack([rows, columns + 0.5, *[np.full(len(rows), -np.inf)] * 5], axis=1)

    found = classes_on_grid(logits_at, np.zeros((9, 9), bool), 4)
    assert_array_equal(found, np.triu(np.ones((9, 9))))


def test_losses_are_those_of_the_unmasked_classes():
    first, second = np.random.default_rng(1).normal(size=(2, 4, 3)).astype(np.float32)
    places, logs = np.array([0, 1, 2, 0]), special.log_softmax(first, axis=1)
    labels, truth = jnp.array(THREE)[places], np.eye(3)[places]
    p, q, at_label = np.exp(logs), special.softmax(second, axis=1), (truth * logs).sum(axis=1)

    def masked(logits):
        return jnp.full((4, 9), -jnp.inf).at[:, jnp.array(THREE)].set(logits)

    for loss, right in [
        (lambda z, _: cross_entropy(z, labels), -at_label),
        (lambda z, _: cross_entropy(z, labels, 0.3), -((0.7 * truth + 0.1) * logs).sum(axis=1)),
        (lambda z, _: smoothed_loss(labels, 0.6)(z), -((0.4 * truth + 0.2) * logs).sum(axis=1)),
        (lambda z, _: log_odds(z, labels), np.log(np.expm1(-at_label))),
        (divergence, special.rel_entr(p, q).sum(axis=1)),
        (jensen_shannon, jensenshannon(p, q, axis=1) ** 2),
    ]:
        values, pull_back = jax.vjp(loss, masked(first), masked(second))
        assert_allclose(values, right, atol=1e-5)
        assert np.isfinite(pull_back(jnp.ones(4))).all()

    # The cross-entropy's gradient is the softmax less the targets.
    loss = randomly_smoothed(jax.random.key(0), labels, 0.3)
    targets = p - jax.grad(lambda z: loss(masked(z)).sum())(first)
    assert_allclose(
        [targets.sum(axis=1), (truth * targets).sum(axis=1)], [[1] * 4, [0.7] * 4], 1e-5
    )
    for loss in (cross_entropy, margin):  # a masked label is wrong, by any margin
        assert np.isposinf(loss(masked(first), jnp.zeros(4, int))).all()


class Linear(nn.Module):
    """Three classes, and then so many that are masked."""

    masked: int = 0

    @nn.compact
    def __call__(self, images):
        logits = nn.Dense(3)(images.reshape(len(images), -1))
        return jnp.pad(logits, [(0, 0), (0, self.masked)], constant_values=-jnp.inf)


def stepped(method, masked):
    state = method.init(tiny.task()._replace(num_classes=3))
    learner = tiny.learner(Linear(masked), label_smoothing=0.1, step=jnp.int32(51))
    return jax.jit(method.step)(jax.random.key(1), learner, state, tiny.batch(), 0.05)


# These have a mean over all classes, or a random draw for each.
BY_CLASS_COUNT = ("fgsm_mep", "fgsm_pco", "fgsm_uap", "liet")
AS_WITHOUT = (
    "df_inf_1",
    "grad_align",
    "elle",
    "n_aaer",
    "nuat",
    "trades",
    "gat",
    "converge_smooth",
)


@pytest.mark.parametrize("name", AS_WITHOUT + BY_CLASS_COUNT)
def test_a_method_updates_as_without_the_masked_classes(name):
    learner, _, statistics = stepped(METHODS[name], masked=4)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((learner.variables, statistics)))
    if name in AS_WITHOUT:
        right = stepped(METHODS[name], masked=0)[0].variables
        jax.tree.map(lambda *pair: assert_allclose(*pair, atol=1e-4), learner.variables, right)


class Shunning(nn.Module):
    """It never answers 3, by a logit of `mask`."""

    mask: float = -np.inf
    num_classes: int = 4

    @nn.compact
    def __call__(self, images):
        logits = nn.Dense(4)(images.reshape(len(images), -1))
        return jnp.where(jnp.arange(4) == 3, self.mask, logits)


@pytest.mark.long
def test_the_monitor_logs_what_it_does_for_a_finite_mask():
    data = Dataset(**tiny.arrays(), num_classes=4, class_names=tuple("abcd"))
    options = {"data": data, "epochs": 1, "batch_size": 12, "epsilon": 0.05, "progress": False}
    ours, right = (
        co_jax.train("rs_fgsm", model=Shunning(mask), **options).metrics()[-1]
        for mask in (-np.inf, -1e4)
    )
    compared = [name for name in right if isinstance(right[name], float) and "seconds" not in name]
    assert {n: ours[n] for n in compared} == pytest.approx({n: right[n] for n in compared}, 1e-3)
    assert {"pgd_accuracy", "grip"} <= {*compared} and any("converged" in n for n in compared)
