import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax.tree_util import Partial

from co_jax import evaluate
from co_jax.errors import UserError
from co_jax.evaluation import passes, suite
from co_jax.evaluation.ledger import Ledger
from co_jax.evaluation.names import ATTACKS
from co_jax.evaluation.results import Evaluation, wilson_interval
from co_jax.evaluation.searches.search import Position, SignSearch
from co_jax.evaluation.searches.square import SQUARES, Square
from co_jax.network import Network
from co_jax.radii import format_epsilon
from tests.linear_models import CENTRE, linear_model, model_l, worst_margins

ZERO = np.array([0])


@pytest.fixture(autouse=True)
def short_square(monkeypatch):
    """These images have a few pixels, so 100 queries search them as well as 5,000."""
    square = Square(steps=100)
    monkeypatch.setitem(SQUARES, "linf", square)


def run(model, images, labels, epsilon, **options):
    """Seven is a width that never narrows, so tests share their compiled code."""
    return evaluate(model, images, labels, epsilon, **{"batch_size": 7} | options)


def scaled_l(scale):
    return Partial(model_l, scale=np.float32(scale))


def pixels(*pairs):
    return np.float32(pairs).reshape(-1, 1, 2, 1)


def random_pixels(count):
    return np.random.default_rng(0).uniform(size=(count, 1, 2, 1)).astype(np.float32)


def normalised_l(images):
    first, second = ((images - 0.5) / 0.25).reshape(-1, 2).T
    return jnp.stack([0.75 * first + second + 0.5, 0 * first], axis=1)


def needle(images):
    """Class 0 but for a patch that only a lucky random start can find."""
    inside = (images[:, 0, 0, 0] > 0.58) & (images[:, 0, 1, 0] > 0.5)
    return jnp.stack([jnp.where(inside, -1.0, 1.0), jnp.zeros(len(images))], axis=1)


def without_gradient(images):
    return model_l(jax.lax.stop_gradient(images))


@pytest.fixture
def shown(monkeypatch):
    """Every batch that the model is shown, with the trials in it."""
    batches, probe = [], passes.probe

    def record(classifier, points, trials, *rest):
        batches.append(jax.tree.map(np.array, (points, trials)))
        return probe(classifier, points, trials, *rest)

    monkeypatch.setattr(passes, "probe", record)
    return batches


@pytest.mark.parametrize("model", [scaled_l(1), normalised_l])
@pytest.mark.parametrize("attack", ATTACKS)
def test_the_radius_is_in_pixels(model, attack):
    assert run(model, CENTRE, ZERO, 18 / 255, attacks=[attack]).worst_case == 1
    assert run(model, CENTRE, ZERO, 19 / 255, attacks=[attack]).worst_case == 0


def test_a_saturated_softmax_does_not_pass_for_robustness():
    result = run(scaled_l(400), CENTRE, ZERO, 19 / 255)
    assert result.counts["fgsm"] == 1
    assert result.worst_case == 0
    assert "zero_gradients" in result.warnings
    assert run(scaled_l(40_000), CENTRE, ZERO, 19 / 255, attacks=["apgd_ce"]).worst_case == 0


def test_a_large_batch_does_not_make_gradients_underflow():
    copies, labels = np.repeat(CENTRE, 256, axis=0), np.zeros(256, int)
    result = run(scaled_l(28), copies, labels, 19 / 255, attacks=["fgsm"], batch_size=256)
    assert result.counts == {"clean": 256, "fgsm": 0, "worst_case": 0}


def test_each_image_is_broken_by_whichever_restart_finds_the_way(shown):
    copies, labels = np.repeat(CENTRE, 40, axis=0), np.zeros(40, int)
    result = run(needle, copies, labels, 0.1, attacks=["pgd_50_10"])
    lucky = set()
    for points, trials in shown:
        wrong = (points[:, 0, 0, 0] > 0.58) & (points[:, 0, 1, 0] > 0.5)
        wrong &= np.abs(points - 0.5).max(axis=(1, 2, 3)) < 0.11  # not the test of batch norm
        lucky |= set(zip(trials.indices[wrong], trials.restarts[wrong], strict=True))
    assert len({restart for _, restart in lucky}) > 1
    assert set(np.flatnonzero(~result.robust)) == {index for index, _ in lucky}


def test_a_wrong_answer_counts_though_a_right_one_has_a_higher_loss():
    def model(images):
        first = images[:, 0, :1, 0]
        right, wrong = jnp.array([0.40, 0.30, 0.30]), jnp.array([0.45, 0.46, 0.09])
        return jnp.log(jnp.where(first > 0.55, wrong, right))

    copies = np.repeat(CENTRE, 7, axis=0)
    result = run(model, copies, np.zeros(7, int), 0.1, attacks=["pgd_50_10"])
    # One start in four is wrong, so an image escapes all ten about one time in eighteen.
    assert result.counts["pgd_50_10"] <= 3


def test_a_wrong_step_counts_though_the_last_is_right():
    def model(images):
        first = images[:, 0, 0, 0]
        jump = jnp.where((first > 0.56) & (first < 0.59), 5.0, 0.0)
        return jnp.stack([2 - first, jump], axis=1)

    result = run(model, CENTRE, ZERO, 0.1, attacks=["fgsm", "pgd_50_10"])
    assert (result.counts["fgsm"], result.counts["pgd_50_10"]) == (1, 0)


def test_an_image_that_is_wrong_when_clean_is_never_robust():
    result = run(scaled_l(1), CENTRE, np.array([1]), 0.2)
    assert set(result.counts.values()) == {0}


@pytest.mark.parametrize("attack", ATTACKS)
def test_the_model_sees_only_the_pixel_range(attack, shown):
    result = run(scaled_l(1), pixels((0, 0), (1, 1)), np.array([1, 0]), 0.2, attacks=[attack])
    points = np.concatenate([points for points, _ in shown])
    assert result.worst_case == 1
    assert (points.min(), points.max()) == (0, 1)
    assert len(np.unique(points)) > 3


@pytest.mark.parametrize(("pixel", "shift"), [(0.5, 0.1001), (1.0, 0.01), (0.5, np.nan)])
def test_an_attack_that_cheats_is_caught(pixel, shift):
    @dataclasses.dataclass(frozen=True)
    class Cheat(SignSearch):
        def start(self, key, ball):
            return Position(ball.centre + shift)

    with pytest.raises(UserError, match="left the ball"):
        run(scaled_l(1), pixels((pixel, pixel)), ZERO, 0.1, attacks=[Cheat(1, 1)])


class Normed(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        return nn.Dense(2)(nn.BatchNorm(use_running_average=not train)(images[:, 0, :, 0]))


def test_batch_norm_runs_on_its_running_statistics_and_changes_no_state():
    network, images = Network(Normed()), random_pixels(20)
    variables = network.init(jax.random.key(0), (1, 2, 1))
    before = jax.tree.map(np.array, variables)
    kernel = before["params"]["Dense_0"]["kernel"]
    labels = (images.reshape(-1, 2) @ kernel).argmax(axis=1)
    result = run(network.classifier(variables), images, labels, 0.2, attacks=["fgsm"])
    expected = worst_margins(kernel, np.zeros(2), images, labels, 0.2) > 0
    np.testing.assert_array_equal(result.robust, expected)
    jax.tree.map(np.testing.assert_array_equal, variables, before)
    with pytest.raises(UserError, match="inference mode"):
        run(lambda x: network.apply(variables, x, train=True)[0], images, labels, 0.2)


def test_constant_logits_give_finite_points_and_a_warning(shown):
    result = run(linear_model(np.zeros((2, 4)), np.zeros(4)), CENTRE, ZERO, 0.1)
    assert all(np.isfinite(points).all() for points, _ in shown)
    assert result.worst_case == 1
    assert list(result.warnings) == ["zero_gradients"]


def random_linear_case(classes, count=24):
    rng = np.random.default_rng(classes)
    angles = 2 * np.pi * np.arange(classes) / classes
    weights = np.stack([np.cos(angles), np.sin(angles)]) * rng.uniform(2, 6, classes)
    bias = -0.5 * weights.sum(axis=0)
    images = random_pixels(count)
    return weights, bias, images, (images.reshape(-1, 2) @ weights + bias).argmax(axis=1)


@pytest.mark.parametrize("classes", [2, 3, 4, 12])
def test_targeted_apgd_finds_the_exact_answer_for_a_linear_model(classes):
    weights, bias, images, labels = random_linear_case(classes)
    expected = worst_margins(weights, bias, images, labels, 0.08) > 0
    result = run(linear_model(weights, bias), images, labels, 0.08, attacks=["apgd_t"])
    assert 0 < expected.sum() < len(images)
    np.testing.assert_array_equal(result.robust, expected)


def test_pgd_has_its_own_accuracy_and_later_attacks_are_labelled_cumulative():
    weights, bias, images, labels = random_linear_case(4)

    # PGD has no gradient away from the images themselves, so it leaves more than FGSM does.
    def model(points):
        at_an_image = (points[:, None] == images).all(axis=(2, 3, 4)).any(axis=1)
        logits = linear_model(weights, bias)(points)
        return jnp.where(at_an_image[:, None], logits, jax.lax.stop_gradient(logits))

    together = run(model, images, labels, 0.08, attacks=list(ATTACKS)[:3])
    alone = run(model, images, labels, 0.08, attacks=["pgd_50_10"])
    assert together.counts["pgd_50_10"] == alone.counts["pgd_50_10"]
    assert together.counts["pgd_50_10"] > together.counts["apgd_ce"]
    assert together.cumulative == ["apgd_ce"]
    assert "with all attacks above" in str(together)


def test_gradients_that_point_away_are_reported():
    def model(images):
        # The value is model L's. The slope is right at the image itself and reversed elsewhere.
        slope = jnp.where(jnp.all(images == 0.5, axis=2, keepdims=True), 1.0, -1.0)
        fixed = jax.lax.stop_gradient(images)
        return model_l(fixed + slope * (images - fixed))

    result = run(model, CENTRE, ZERO, 0.072, attacks=["fgsm", "pgd_50_10"])
    assert result.counts == {"clean": 1, "fgsm": 0, "pgd_50_10": 1, "worst_case": 0}
    assert set(result.warnings) == {"one_step_beats_many", "pgd_far_above_worst_case"}


def test_square_goes_on_to_all_survivors_once_its_sample_breaks(monkeypatch):
    monkeypatch.setattr(suite, "SQUARE_SAMPLE", 2)
    result = run(without_gradient, np.repeat(CENTRE, 7, axis=0), np.zeros(7, int), 0.072)
    assert result.counts["apgd_t"] > 2
    assert (result.counts["square"], result.square_sample) == (0, None)
    assert "Black-box beats white-box" in str(result)


def test_a_square_sample_is_not_shown_as_an_accuracy(monkeypatch, shown):
    monkeypatch.setattr(suite, "SQUARE_SAMPLE", 2)
    images = pixels((1, 1), (0.9, 0.9), (0.6, 0.6), (0.8, 0.8))
    result = run(scaled_l(1), images, np.zeros(4, int), 0.05)
    assert "square" not in result.accuracy
    assert "a sample of 2 of the 4 survivors" in str(result)
    assert 2 in shown[-1][1].indices  # the nearest to the boundary
    assert not result.warnings


def test_nan_logits_count_as_wrong_and_are_reported():
    def model(images):
        return jnp.where(images[:, 0, :1, 0] < 0.78, jnp.nan, model_l(images))

    images = pixels((0.5, 1), (0.8, 1), (1, 1))
    result = run(model, images, np.zeros(3, int), 0.05, attacks=["fgsm"])
    assert (result.counts["clean"], result.robust.tolist()) == (2, [False, False, True])
    assert "2 images" in result.warnings["nan_logits"]


def test_nan_gradients_are_reported_and_square_sees_past_them():
    result = run(lambda x: model_l(x + jnp.sqrt(0 * x)), CENTRE, ZERO, 0.072)
    assert result.worst_case == 0
    assert "nan_gradients" in result.warnings


def test_square_needs_no_derivative():
    def model(images):
        shape = jax.ShapeDtypeStruct(images.shape, images.dtype)
        return model_l(jax.pure_callback(lambda x: x, shape, images))

    assert run(model, CENTRE, ZERO, 19 / 255, attacks=["square"]).worst_case == 0


def test_broken_images_take_no_more_passes(shown):
    images = pixels(*[(0.43, 0.43)] * 49, *[(1, 1)] * 7)
    run(scaled_l(1), images, np.zeros(56, int), 0.2, attacks=["pgd_50_10"])
    robust_passes, clean_passes = 7 * 10 * 51 // 7, 56 // 7 + 1
    assert len(shown) - clean_passes - robust_passes < 60  # without eviction, 3,570


def test_counts_radii_and_weights_share_one_compiled_model_in_true_float32():
    traces = []

    def model(scale, images):
        traces.append(jax.config.jax_default_matmul_precision)
        return model_l(images, scale)

    for count, value in [(3, 0.1), (9, 0.2), (12, 0.3)]:
        classifier = Partial(model, np.float32(value))
        run(classifier, random_pixels(count), np.zeros(count, int), value)
    # Compiled with the gradient, and without for Square. Each call traces it to notice an edit.
    assert traces.count("highest") == 2 + 3
    assert (
        len(traces) == 2 + 3 + 2
    )  # and once each for the logits' shape, and that a gradient exists


def lucky_starts(batch_size, **options):
    copies, labels = np.repeat(CENTRE, 30, axis=0), np.zeros(30, int)
    result = run(
        needle, copies, labels, 0.1, attacks=["pgd_50_10"], batch_size=batch_size, **options
    )
    return result.robust.tolist()


def test_draws_depend_on_the_seed_but_not_on_the_batch_or_the_devices():
    expected = lucky_starts(7)
    assert 0 < sum(expected) < 30
    assert lucky_starts(32) == expected
    assert lucky_starts(7, seed=2**32 - 1) != expected
    script = (
        "import jax; from tests.test_evaluation import lucky_starts, passes\n"
        "probe = passes.probe\n"
        "def split_probe(classifier, points, *rest):\n"
        "    assert len(points.addressable_shards[3].data) == len(points) // 4\n"
        "    return probe(classifier, points, *rest)\n"
        "passes.probe = split_probe; print(lucky_starts(30))"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"},
        cwd=Path(__file__).parents[1],
        text=True,
    )
    assert output.strip() == str(expected)


@pytest.mark.parametrize("stop_after", [2, 40, 150])
def test_a_ledger_resumes_to_the_same_result_with_less_work(stop_after):
    arguments = needle, np.repeat(CENTRE, 21, axis=0), np.zeros(21, int), 0.1
    whole, saved, rest = [], [], []
    ledger = Ledger.blank(21)

    def watch(progress):
        whole.append((progress.work_done, progress.work_left()))
        if len(whole) == stop_after:
            saved.append(ledger.to_bytes())

    expected = run(*arguments, ledger=ledger, on_progress=watch)
    resumed = run(*arguments, ledger=Ledger.from_bytes(saved[0]), on_progress=rest.append)
    assert resumed.to_json() == expected.to_json()
    assert rest[-1].work_done < whole[-1][0]
    assert whole[0][1] >= whole[-1][0] - whole[0][0] > whole[-1][1] == 0


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"images": CENTRE * 255}, "Divide by 255"),
        ({"images": CENTRE / 255}, "divided by 255 twice"),
        ({"images": np.float16(2 * CENTRE / 255)}, "divided by 255 twice"),
        ({"images": CENTRE - 1}, "Normalise inside the classifier"),
        ({"images": CENTRE * np.nan}, "NaN"),
        ({"images": CENTRE[:0]}, "at least one"),
        ({"images": np.zeros((1, 3, 32, 32))}, "channels-first"),
        ({"labels": [2]}, "0 to 1"),
        ({"labels": [-1]}, "0 to 1"),
        ({"labels": [0.5]}, "one integer per image"),
        ({"labels": [[1, 0]]}, "one integer per image"),
        ({"epsilon": 8}, "8/255"),
        ({"epsilon": -0.1}, "at least 0"),
        ({"epsilon": np.nan}, "at least 0"),
        ({"attacks": ["pgd"]}, "pgd_K_R"),
        ({"attacks": []}, "Choose from"),
        ({"pgd_step": 0}, "positive"),
        ({"batch_size": 0}, "at least 1"),
        ({"seed": -1}, "whole number"),
        ({"search_precision": "float16"}, "auto, float32, bfloat16"),
        ({"classifier": lambda x: model_l(x)[:, :1]}, "two or more classes"),
        ({"classifier": lambda x: (model_l(x), {})}, "a tuple"),
    ],
)
def test_bad_input_is_refused_with_the_reason(change, reason):
    arguments = {"classifier": model_l, "images": CENTRE, "labels": ZERO, "epsilon": 0.1}
    with pytest.raises(UserError, match=reason):
        evaluate(**arguments | change)


@pytest.mark.parametrize(("right", "count"), [(0, 16), (16, 16), (470, 1000)])
def test_the_interval_is_scipys(right, count):
    expected = scipy.stats.binomtest(right, count).proportion_ci(method="wilson")
    np.testing.assert_allclose(wilson_interval(right, count), expected, atol=1e-12)


def test_a_result_survives_json():
    result = run(scaled_l(1), pixels((0.5, 0.5), (1, 1)), np.zeros(2, int), 0.1, attacks=["fgsm"])
    restored = Evaluation.from_json(json.loads(json.dumps(result.to_json())))
    assert restored.robust.tolist() == [False, True]
    assert restored.summary() == result.summary()


def test_radii_are_spelt_as_people_write_them():
    assert [format_epsilon(each) for each in (8 / 255, 0.2, 0.031)] == ["8/255", "0.2", "0.031"]


def test_saved_results_can_be_read_without_jax():
    script = "import sys, co_jax.runs.evaluations; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[1])
