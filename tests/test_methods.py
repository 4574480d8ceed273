"""Each method's reductions and invariants, one step at a time."""

from dataclasses import replace

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from co_jax.attacks import FGSM, PGD
from co_jax.errors import UserError
from co_jax.methods import Adversarial, GradAlign, sora
from co_jax.methods.adversarial import step_statistics
from co_jax.methods.distances import nuclear_norm
from co_jax.methods.dropout import drop
from co_jax.ops.keys import derive
from co_jax.options.presets import METHODS, WONG_RS_FGSM
from tests import tiny

KEY = jax.random.key(2)


def step(method, state=None, epsilon=tiny.EPSILON, learner=None, **changes):
    method = METHODS[method] if isinstance(method, str) else method
    state = method.init(tiny.task()) if state is None else state
    learner = learner or tiny.learner(**changes)
    return jax.jit(method.step)(KEY, learner, state, tiny.batch(), epsilon)


def assert_same_update(first, second):
    chex.assert_trees_all_close(first[0].variables, second[0].variables, atol=2e-6)


def without(name, **changes):
    return replace(METHODS[name], penalty=replace(METHODS[name].penalty, **changes))


@pytest.mark.parametrize(
    ("reduced", "base", "at"),
    [
        (without("grad_align", weight=0.0), "fgsm", 0),
        (replace(METHODS["dropout_schedule"], rate=0.0), "fgsm", 0),
        ("dropout_schedule", "fgsm", 50),
        (replace(METHODS["switch_to_pgd"], drop=1.1), Adversarial(WONG_RS_FGSM), 0),
        (without("rs_aaer", logit_weight=0.0), Adversarial(WONG_RS_FGSM), 0),
        (without("n_aaer", logit_weight=0.0), "n_fgsm", 0),
        (replace(METHODS["nuat"], weight=0.0), "standard", 51),
        (replace(METHODS["free"], repeats=1), "standard", 0),
        (Adversarial(FGSM, GradAlign()), "grad_align", 0),
    ],
)
def test_reductions(reduced, base, at):
    assert_same_update(step(reduced, step=jnp.int32(at)), step(base, step=jnp.int32(at)))


def test_only_the_descent_pass_updates_the_running_statistics():
    chex.assert_trees_all_close(
        step("grad_align")[0].variables["batch_stats"], step("fgsm")[0].variables["batch_stats"]
    )
    learner, batch = tiny.learner(), tiny.batch()
    shown = batch.images + FGSM(KEY, learner.classifier, batch, tiny.EPSILON).delta
    features = shown @ learner.variables["params"]["Dense_0"]["kernel"]
    running = step("fgsm")[0].variables["batch_stats"]["BatchNorm_0"]["mean"]
    assert_allclose(running, 0.5 * features.mean((0, 1, 2)), atol=1e-6)


def test_the_attack_computes_no_weight_gradients():
    def products(name):
        arguments = (KEY, tiny.learner(), None, tiny.batch(), 0.1)
        text = jax.jit(METHODS[name].step).lower(*arguments).as_text()
        return text.count("stablehlo.dot_general")

    # Two layers. The attack goes forward and back to the input; the descent adds the weights.
    # The last product is the cosine for `pert_align`.
    assert products("fgsm") == 2 * 2 + 2 * 3 + 1


def test_the_step_counts_abnormal_examples_and_the_gradients_pixels():
    learner, batch = tiny.learner(), tiny.batch()
    for size, share in [(1.0, 0), (-1.0, 1)]:  # a small step down the gradient lowers every loss
        found = FGSM(KEY, learner.as_evaluated, batch, 1e-3)
        _, descent = learner.descend(batch.images, batch.labels)
        logits = learner.as_evaluated(batch.images + size * found.delta)
        statistics = step_statistics(found, descent._replace(logits=logits), batch.labels)
        assert statistics["abnormal_share"] == share
    gradient = np.abs(found.gradient).reshape(12, -1)
    expected = np.mean(gradient.sum(axis=1) ** 2 / np.sum(gradient**2, axis=1))
    assert_allclose(statistics["participation_ratio"], expected, rtol=1e-5)


def test_dropout_takes_whole_channels_and_keeps_the_mean():
    maps = drop(KEY, jnp.ones((50, 3, 3, 40)), 0.25)
    assert_array_equal(maps.min((1, 2)), maps.max((1, 2)))
    assert_allclose([np.mean(maps == 0), maps.mean()], [0.25, 1], atol=0.04)


def test_dropout_fades_linearly_and_acts():
    dropped = step("dropout_schedule", step=jnp.int32(10))
    assert dropped[2]["dropout_rate"] == pytest.approx(0.4)
    assert abs(dropped[2]["train_loss"] - step("fgsm")[2]["train_loss"]) > 1e-3


class Affine(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        return nn.Dense(3)(images.reshape(len(images), -1))


def test_dropout_refuses_a_model_that_it_cannot_reach():
    with pytest.raises(UserError, match="ReLU"):
        step("dropout_schedule", module=Affine())


def test_switch_uses_pgd_after_a_drop_until_the_next_check():
    method = METHODS["switch_to_pgd"]
    dropped = method.init(tiny.task())._replace(best_accuracy=jnp.float32(1))
    switched = step(method, dropped)
    assert_same_update(switched, step(Adversarial(PGD())))
    recovered = switched[1]._replace(best_accuracy=jnp.float32(0))
    assert step(method, recovered, step=jnp.int32(19))[2]["pgd_share"]
    assert not step(method, recovered, step=jnp.int32(20))[2]["pgd_share"]


def test_switch_never_steers_by_test_images():
    with pytest.raises(UserError, match="`validation="):
        METHODS["switch_to_pgd"].init(tiny.task()._replace(held_out=None))


def test_free_at_radius_zero_repeats_clean_training_and_advances_the_schedule():
    optimizer = tiny.config(recipe="cyclic").optimizer
    learner, batch = tiny.learner(total_steps=2), tiny.batch()
    learner = expected = replace(learner, optimizer=optimizer)
    for part in (1, 2, 3):
        expected = replace(expected, step=part - 1, total_steps=6)
        expected, _ = expected.descend(batch.images, batch.labels)
    free = replace(METHODS["free"], repeats=3)
    assert_same_update(step(free, epsilon=0.0, learner=learner), [expected])


def test_free_hands_its_perturbation_to_the_next_batch():
    once, batch = replace(METHODS["free"], repeats=1), tiny.batch()
    _, delta, _ = step(once)
    fgsm = FGSM(KEY, tiny.learner().classifier, batch, tiny.EPSILON)
    assert_allclose(delta, fgsm.delta, atol=1e-7)
    assert_same_update(step(once, delta), step("fgsm"))


def test_mep_without_momentum_stores_the_perturbation_in_its_own_rows():
    method, batch = replace(METHODS["fgsm_mep"], momentum=0.0, weight=0.0), tiny.batch()
    before = jax.tree.map(lambda x: x + 0.01 if x.ndim > 1 else x + 1, method.init(tiny.task()))
    learner, after, _ = step(method, before)
    chex.assert_trees_all_equal(*jax.tree.map(lambda x: x[12:], (before, after)))
    # 0.6 on the true class of three is a smoothing of 0.6.
    expected = tiny.learner().descend(batch.images + after.start[:12], batch.labels, None, 0.6)
    assert_same_update([learner], expected)
    assert np.abs(after.momentum[:12]).sum() == pytest.approx(1)


@pytest.mark.parametrize(("epoch", "is_reset"), [(39, False), (40, True)])
def test_mep_resets_after_40_of_110_epochs(epoch, is_reset):
    old = METHODS["fgsm_mep"].init(tiny.task())
    old = old._replace(momentum=old.momentum + 100, period=old.period + 1)
    _, new, _ = step("fgsm_mep", old, step=jnp.int32(epoch * 10), total_steps=1100)
    assert_allclose(new.momentum[:12], 0 if is_reset else 30, atol=0.1)


def test_nuclear_norm_is_the_length_of_one_row_and_the_mean_of_a_diagonal():
    assert nuclear_norm(jnp.array([[3.0, 4.0, 12.0]])) == pytest.approx(13)
    assert nuclear_norm(jnp.diag(jnp.array([1.0, -5.0]))) == pytest.approx(3)


def test_sora_ratio_is_one_for_an_affine_loss():
    gradient = jax.random.normal(KEY, (5, 7))
    assert sora.slope_ratio(gradient, gradient) == pytest.approx(1)
    assert sora.slope_ratio(gradient, -0.5 * gradient) == pytest.approx(-0.5)
    _, ratio, statistics = step("sora", epsilon=0.0)  # over no distance, any loss is affine
    assert_allclose([ratio, statistics["pert_align"]], [0.95 * 0.99 + 0.05, 1], rtol=1e-5)


def test_sora_step_lies_between_its_bounds():
    steps = [step("sora", jnp.float32(v))[2]["attack_step"] for v in (1, 0.99, 0.9, -1)]
    assert_allclose(steps, [2, 2, 0.4, 0.02], rtol=1e-5)


def test_averaging_includes_the_running_statistics():
    before = tiny.learner().variables
    after = step("fgsm", average=before, average_decay=0.9)[0]
    expected = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, before, after.variables)
    chex.assert_trees_all_close(after.average, expected, atol=1e-6)
    assert set(after.average) == {"params", "batch_stats"}


def test_label_smoothing_is_pytorchs():
    batch, learner = tiny.batch(), tiny.learner(label_smoothing=0.3)
    log_probabilities = jax.nn.log_softmax(learner.classifier(batch.images))
    expected = -np.mean(np.sum((0.1 + 0.7 * np.eye(3)[batch.labels]) * log_probabilities, axis=1))
    assert_allclose(step("standard", learner=learner)[2]["train_loss"], expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["nuat", "fgsm_mep"])
def test_whole_update_matches_pytorch_autograd(name, torch):
    learner, batch, epsilon = tiny.learner(Affine(), step=jnp.int32(45)), tiny.batch(), 0.05
    dense = learner.variables["params"]["Dense_0"]
    kernel, bias = (
        torch.tensor(np.array(dense[k]), requires_grad=True) for k in ("kernel", "bias")
    )
    x, y = torch.tensor(np.array(batch.images)), torch.tensor(np.array(batch.labels)).long()
    start = METHODS[name].attack.start(derive(KEY, "attack"), batch.images, epsilon)
    start = torch.tensor(np.array(start), requires_grad=True)

    def f(images):
        return images.flatten(1) @ kernel + bias

    def ce(logits, smoothing=0.0):
        return torch.nn.functional.cross_entropy(logits, y, label_smoothing=smoothing)

    def nuclear(logits):
        return 4.5 * 45 / 90 * torch.linalg.matrix_norm(logits, "nuc") / 12

    z0 = f(x + start)
    objective = ce(z0) + nuclear(f(x) - z0) if name == "nuat" else ce(z0, 0.6)
    (gradient,) = torch.autograd.grad(objective, start, retain_graph=True)
    z1 = f((x + (start + epsilon * gradient.sign()).clamp(-epsilon, epsilon)).clamp(0, 1).detach())
    nuat, mep = ce(f(x)) + nuclear(f(x) - z1), ce(z1, 0.6) + 10 * ((z1 - z0) ** 2).mean()
    (nuat if name == "nuat" else mep).backward()
    after = step(name, learner=learner)[0].variables["params"]["Dense_0"]["kernel"]
    assert_allclose(dense["kernel"] - after, kernel.grad, atol=1e-5)


def test_a_descent_gives_the_logits_from_before_its_update():
    learner, batch = tiny.learner(), tiny.batch()
    after, seen = learner.descend(batch.images, batch.labels)
    np.testing.assert_allclose(seen.logits, learner.classifier(batch.images), atol=1e-6)
    assert not np.allclose(seen.logits, after.classifier(batch.images), atol=1e-3)
