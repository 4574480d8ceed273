"""What `evaluate` refuses or warns of, because its counts would mislead."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from co_jax import evaluate
from co_jax.errors import UserError
from co_jax.evaluation.inputs import check_steps
from co_jax.evaluation.results import Evaluation
from co_jax.options import make_config
from co_jax.options.presets import METHODS
from co_jax.studies.catalogue import STUDIES
from tests.linear_models import CENTRE, model_l, worst_margins

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.uniform(0.1, 0.9, (24, 6, 6, 1)).astype(np.float32)
WEIGHTS = RANDOM.normal(size=(36, 4)).astype(np.float32)
BIAS = -0.5 * WEIGHTS.sum(axis=0)
KEY = jax.random.key(0)


def linear(images):
    return images.reshape(len(images), -1) @ WEIGHTS + BIAS


LABELS = linear(IMAGES).argmax(axis=1)


def run(model, count=24, attacks=("fgsm",), **options):
    return evaluate(model, IMAGES[:count], LABELS[:count], 0.02, attacks=attacks, **options)


def dropout(images):
    return linear(0.5 + (images - 0.5) * jax.random.bernoulli(KEY, 0.9, images.shape) / 0.9)


UNSOUND = {
    "batch norm": (lambda x: linear((x - x.mean()) / x.std()), "other images in its batch"),
    "dropout": (dropout, "random"),
    "noise": (lambda x: linear(x + 0.01 * jax.random.normal(KEY, x.shape)), "random"),
    "dropout and a mask": (lambda x: dropout(x).at[:, 3].set(-1e9), "random"),
    "softmax": (lambda x: jax.nn.softmax(linear(x)), "probabilities"),
    "confident softmax": (lambda x: jax.nn.softmax(1e4 * linear(x)), "probabilities"),
    "half softmax": (lambda x: jax.nn.softmax(jnp.bfloat16(linear(x))), "probabilities"),
    "sigmoid": (lambda x: jax.nn.sigmoid(100 * linear(x)), "probabilities"),
}


@pytest.mark.parametrize(("count", "batch_size"), [(1, 1), (24, 1), (24, 2), (1, 7), (24, None)])
@pytest.mark.parametrize("name", UNSOUND)
def test_an_unsound_classifier_is_refused_at_any_width(name, count, batch_size):
    model, cause = UNSOUND[name]
    with pytest.raises(UserError, match=cause):
        run(model, count, batch_size=batch_size)


@pytest.mark.parametrize(
    ("model", "batch_size"),
    [
        (linear, 1),
        (lambda x: jax.nn.log_softmax(10 * linear(x)), 7),
        (lambda x: 0.25 + (linear(x) - linear(x).mean(1, keepdims=True)) / 100, 7),  # sums to 1
        (lambda x: x.reshape(1, 36) @ WEIGHTS + BIAS, 1),  # takes only one image
    ],
)
def test_a_sound_classifier_gets_its_exact_count(model, batch_size):
    expected = worst_margins(WEIGHTS, BIAS, IMAGES, LABELS, 0.02) > 0
    assert 0 < expected.sum() < 24
    result = run(model, attacks=["apgd_t"], batch_size=batch_size)
    np.testing.assert_array_equal(result.robust, expected)


@pytest.mark.parametrize(("dtype", "error"), [(jnp.float32, 1e-5), (jnp.bfloat16, 2**-7)])
def test_rounding_that_depends_on_the_row_is_not_randomness(dtype, error):
    def model(images):
        return (linear(images) * (1 + error * (jnp.arange(len(images)) > 3)[:, None])).astype(dtype)

    assert run(model, batch_size=7).counts["clean"] >= 23


@pytest.mark.parametrize(("step", "cure"), [(2 / 255, "0.25"), (8 / 255, "1")])
def test_a_step_in_pixels_is_refused_with_its_multiple_of_epsilon(step, cure):
    with pytest.raises(UserError, match=rf"cannot cross the ball.*8/255, set it to {cure}\.$"):
        evaluate(model_l, CENTRE, [0], 8 / 255, pgd_step=step)
    assert evaluate(model_l, CENTRE, [0], 8 / 255, pgd_step=step, attacks=["fgsm"]).worst_case == 1


def test_the_shortest_published_step_is_taken():
    result = evaluate(model_l, CENTRE, [0], 19 / 255, pgd_step=1 / 30, attacks=["pgd_50_10"])
    assert result.worst_case == 0


def check(config):
    check_steps(config.method, config.evaluation_step, config.epsilon)


@pytest.mark.parametrize(
    ("method", "setting", "cure"),
    [
        ("fgsm", "evaluation_step=2/255", "0.25"),
        ("pgd", "method.attack.step=2/255", "0.25"),
        ("switch_to_pgd", "method.pgd.step=2/255", "0.25"),
        ("rs_fgsm", "method.attack.step=10/255", "1.25"),
        ("step_size_search", "method.attack.inner.step=10/255", "1.25"),
    ],
)
def test_a_runs_step_in_pixels_is_refused(method, setting, cure):
    config = make_config(method, overrides=[setting])  # which a saved run needs to open
    with pytest.raises(UserError, match=rf"set it to {cure}\.$"):
        check(config)


def test_every_published_step_and_a_short_attack_pass():
    configs = [make_config(method) for method in METHODS]
    configs += [make_config("pgd", overrides=["method.attack.steps=2"])]
    configs += [make_config("rs_fgsm", overrides=["method.attack.step=0"])]
    for study in STUDIES.values():
        for case in study.cases:
            overrides = [*study.overrides, *map("=".join, case.settings.items())]
            configs.append(make_config(case.method, overrides=overrides))
    assert [check(config) for config in configs] == [None] * len(configs)


def answering(answers, labels):
    """The evaluation of a model that gives these answers, which each image's pixel spells."""
    images = (np.float32(answers)[:, None] + 1) / 11

    def model(x):
        return -jnp.square(11 * x - 1 - jnp.arange(10))

    return evaluate(model, images, np.array(labels), 0.0, attacks=["fgsm"])


TWO, TEN = np.arange(100) % 2, np.arange(100) % 10
SKEWED = (np.arange(120) >= 101).astype(int)


@pytest.mark.parametrize(
    ("answers", "labels", "chance", "sign"),
    [
        (0 * TWO, TWO, 0.5, "one class for all 100 images"),
        (0 * SKEWED, SKEWED, 101 / 120, "one class"),
        (np.arange(100) // 2 % 2, TWO, 0.5, "50.0% of always answering the largest class"),
        (np.arange(120) % 60 == 0, SKEWED, 101 / 120, "largest class"),
        (TWO, TWO, 0.5, None),
        (np.where(np.arange(100) < 40, TEN, 0), TEN, 0.1, None),
        # Too few to tell.
        ([3, 8, 8, 0], [3, 8, 8, 0], 0.5, None),
        ([3, 1, 2, 5], [3, 8, 8, 0], 0.5, None),
        ([8, 8, 8, 8], [8, 8, 8, 0], 0.75, None),
        # One class is all there is.
        ([1] * 30, [1] * 30, 1, None),
        ([1] * 20 + [0] * 10, [1] * 30, 1, None),
    ],
)
def test_a_model_at_chance_is_said_to_have_learned_nothing(answers, labels, chance, sign):
    result = answering(answers, labels)
    assert result.summary()["chance"] == chance
    warning = result.warnings.get("learned_nothing")
    assert warning is None if sign is None else sign in warning


def test_constant_outputs_get_the_warning_and_are_not_taken_for_probabilities():
    result = run(lambda x: jax.nn.one_hot(jnp.zeros(len(x), int), 4))
    assert "one class" in result.warnings["learned_nothing"]


def test_a_saved_result_may_lack_the_level_of_chance():
    fields = json.loads(json.dumps(answering(0 * TWO, TWO).to_json()))
    assert "learned_nothing" in Evaluation.from_json(fields).warnings
    del fields["chance"], fields["classes_answered"]
    older = Evaluation.from_json(fields)
    assert (older.worst_case, older.chance) == (0.5, None)
