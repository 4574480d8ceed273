"""Searches in bfloat16 with verdicts in float32, on the accelerator's code path."""

import collections
import dataclasses
import io
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from co_jax import evaluate, hardware
from co_jax.evaluation import passes, pool, suite
from co_jax.evaluation.ledger import SEARCH, Ledger
from co_jax.evaluation.names import ATTACKS
from co_jax.evaluation.searches.square import SQUARES, Square
from co_jax.evaluation.suite import sample
from co_jax.network import Network
from tests.linear_models import CENTRE, model_l, worst_margins
from tests.test_evaluation import needle, pixels, random_linear_case, random_pixels

pytestmark = pytest.mark.usefixtures("accelerator_path")
ZERO = np.array([0])


class Typed(nn.Module):
    """Computes `function(images, *weights)` in its dtype, as the built-in networks do."""

    function: Callable
    dtype: object = jnp.float32

    @nn.compact
    def __call__(self, images, train):
        weights = self.variables["params"]["weights"]
        return self.function(*(each.astype(self.dtype) for each in (images, *weights)))


def typed(function, *weights, **normalisation):
    variables = {"params": {"weights": tuple(map(np.float32, weights))}}
    return Network(Typed(function), **normalisation).classifier(variables)


def affine(images, weights, bias):
    return images.reshape(len(images), -1) @ weights + bias


def scaled_l(scale=1):
    return typed(affine, [[3 * scale, 0], [4 * scale, 0]], [-3 * scale, 0])


@pytest.fixture
def short_square(monkeypatch):
    square = Square(steps=100)
    monkeypatch.setitem(SQUARES, "linf", square)


@pytest.fixture
def run(short_square):
    def call(model, images, labels, epsilon, **options):
        result = evaluate(model, images, labels, epsilon, **{"batch_size": 7} | options)
        assert result.search_precision == options.get("search_precision", "bfloat16")
        return result

    return call


@pytest.fixture
def fast_only(monkeypatch):
    """No survivor is attacked again, so whatever breaks is the fast search's doing."""
    monkeypatch.setattr(suite, "RECHECK_SAMPLE", 0)
    monkeypatch.setattr(suite, "SQUARE_RECHECK_SAMPLE", 0)


@pytest.mark.parametrize("attack", ATTACKS)
def test_the_radius_is_in_pixels(run, attack, fast_only):
    normalised = typed(affine, [[0.75, 0], [1, 0]], [0.5, 0], mean=(0.5,), deviation=(0.25,))
    for model in (scaled_l(), normalised):
        assert run(model, CENTRE, ZERO, 18 / 255, attacks=[attack]).worst_case == 1
        assert run(model, CENTRE, ZERO, 19 / 255, attacks=[attack]).worst_case == 0


def test_a_saturated_softmax_does_not_pass_for_robustness(run, fast_only):
    assert run(scaled_l(400), CENTRE, ZERO, 19 / 255).worst_case == 0


@pytest.mark.parametrize("attack", ["fgsm", "pgd_50_10"])
def test_gradients_do_not_underflow(run, attack, fast_only):
    copies, labels = np.repeat(CENTRE, 256, axis=0), np.zeros(256, int)
    assert run(scaled_l(28), copies, labels, 19 / 255, attacks=[attack]).worst_case == 0


def test_any_wrong_point_of_any_restart_counts_whatever_its_loss(run, fast_only):
    def lucky(images):
        right, wrong = jnp.array([0.40, 0.30, 0.30]), jnp.array([0.45, 0.46, 0.09])
        return jnp.log(jnp.where(images[:, 0, :1, 0] > 0.55, wrong, right))

    arguments = lucky, np.repeat(CENTRE, 40, axis=0), np.zeros(40, int), 0.1
    fast = run(*arguments, attacks=["pgd_50_10"])
    exact = run(*arguments, attacks=["pgd_50_10"], search_precision="float32")
    # One start in four is wrong, so an image escapes all ten about one time in eighteen.
    assert fast.counts["pgd_50_10"] <= 8
    np.testing.assert_array_equal(fast.robust, exact.robust)


def test_a_wrong_step_counts_though_the_last_is_right(run, fast_only):
    def band(images):
        first = images[:, 0, 0, 0]
        return jnp.stack([2 - first, jnp.where((first > 0.56) & (first < 0.59), 5, 0)], axis=1)

    assert run(typed(band), CENTRE, ZERO, 0.1, attacks=["pgd_50_10"]).worst_case == 0


def test_the_model_sees_only_finite_points_in_the_pixel_range(run, monkeypatch):
    shown, probe = [], passes.probe
    monkeypatch.setattr(passes, "probe", lambda *a: shown.append(np.array(a[1])) or probe(*a))
    assert run(scaled_l(), pixels((0, 0), (1, 1)), np.array([1, 0]), 0.2).worst_case == 1
    assert "zero_gradients" in run(scaled_l(0), CENTRE, ZERO, 0.1).warnings
    assert (np.min(shown), np.max(shown)) == (0, 1)


def test_targeted_apgd_finds_the_exact_answer_for_a_linear_model(run, fast_only):
    weights, bias, images, labels = random_linear_case(4)
    result = run(typed(affine, weights, bias), images, labels, 0.08, attacks=["apgd_t"])
    expected = worst_margins(weights, bias, images, labels, 0.08) > 0
    np.testing.assert_array_equal(result.robust, expected)


def shifted_when_fast(images, shift):
    logits = model_l(images)
    return logits if images.dtype == jnp.float32 else logits.at[:, 0].add(shift)


@pytest.mark.parametrize("attack", ["pgd_50_10", "square"])
def test_only_float32_gives_verdicts(run, attack, fast_only):
    always_wrong, never_wrong = (typed(shifted_when_fast, shift) for shift in (-1, 1))
    assert run(always_wrong, CENTRE, ZERO, 18 / 255, attacks=[attack]).worst_case == 1
    assert run(never_wrong, CENTRE, ZERO, 19 / 255, attacks=[attack]).worst_case == 0
    result = run(typed(shifted_when_fast, np.nan), CENTRE, ZERO, 18 / 255, attacks=[attack])
    assert (result.worst_case, result.nan_logits) == (1, 0)


def misleading_when_fast(images):
    """Model L, with its slope reversed in half precision."""
    fixed = jax.lax.stop_gradient(images)
    return model_l(images if images.dtype == jnp.float32 else 2 * fixed - images)


def test_a_fast_search_that_is_misled_is_repeated_on_all_survivors(run, monkeypatch):
    monkeypatch.setattr(suite, "RECHECK_SAMPLE", 4)
    images = pixels(*[(0.5, 0.5)] * 12, *[(1, 1)] * 3)
    result = run(typed(misleading_when_fast), images, np.zeros(15, int), 0.072, attacks="pgd_50_10")
    assert result.robust.tolist() == [False] * 12 + [True] * 3
    assert result.rechecks == {"pgd_50_10": {"tried": 15, "broken": 12}}
    assert "12 of 15 for PGD-50-10" in str(result)


@pytest.mark.parametrize(
    ("count", "near", "drawn", "is_beyond"),
    [(500, 2, 0, False), (500, 3, 0, True), (500, 0, 1, True), (10_000, 24, 0, False)]
    + [(count, 25, 0, True) for count in (10_000, 50_000)],
)
def test_chance_explains_only_a_few_near_misses(count, near, drawn, is_beyond):
    few = sample(np.arange(count) % 2 == 0, np.arange(count), 64, seed=0)
    assert np.flatnonzero(few.near).tolist() == list(range(count - 64, count, 2))
    broken = np.zeros(count, bool)
    broken[np.flatnonzero(few.near)[:near]] = broken[np.flatnonzero(few.drawn)[:drawn]] = True
    assert few.breaks_beyond_chance(broken) == is_beyond


def test_a_fast_search_resumes_to_the_same_result_at_another_width(run, monkeypatch):
    monkeypatch.setattr(suite, "RECHECK_SAMPLE", 4)
    arguments = needle, np.repeat(CENTRE, 9, axis=0), np.zeros(9, int), 0.1
    options, ledger, saved = {"attacks": ["pgd_50_10"]}, Ledger.blank(9), []
    watch = {"ledger": ledger, "on_progress": lambda _: saved.append(ledger.to_bytes())}
    expected = run(*arguments, **options, **watch)
    for content in (saved[3], saved[-2]):
        resumed = run(*arguments, **options, ledger=Ledger.from_bytes(content), batch_size=16)
        assert resumed.to_json() == expected.to_json()


def test_the_progress_of_format_1_is_taken_up():
    old = {name: np.ones(3, bool) for name in ("seen", "correct")}
    old |= {name: np.zeros(3, bool) for name in ("zero_gradient", "nan_gradient", "nan_logits")}
    old |= {"rivals": np.ones((3, 10), np.int32), "closest": np.float32([-1, 2, -3])}
    old |= {"broken": np.zeros((5, 3), bool), "survived": np.zeros((5, 10, 3), bool)}
    old["broken"][1, 1] = old["survived"][1, 4, 2] = True
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **old)
    ledger = Ledger.from_bytes(buffer.getvalue())
    broken, survived, margins = map(np.array, zip(*ledger.searches.values(), strict=True))
    assert list(ledger.searches) == [(SEARCH, attack) for attack in ATTACKS]
    assert np.argwhere(broken).tolist() == [[1, 1]]
    assert np.argwhere(survived).tolist() == [[1, 4, 2]]
    assert margins.max(axis=0).tolist() == [-1, 2, -3]


@dataclasses.dataclass
class Counts:
    calls: int = 0
    waits: int = 0
    passes: collections.Counter = dataclasses.field(default_factory=collections.Counter)


@pytest.mark.long
def test_a_full_evaluation_makes_few_float32_passes_and_few_waits(monkeypatch):
    """Rows that are idle count as passes too, and any reading of a device's array as a wait."""
    counts, probe = Counts(), passes.probe
    array_type, last_wait = type(jnp.zeros(())), [None]

    def counted_probe(classifier, points, trials, objective, epsilon, gradient, precision, *rest):
        counts.calls += 1
        counts.passes[precision] += len(points) * (2 if gradient else 1)
        return probe(classifier, points, trials, objective, epsilon, gradient, precision, *rest)

    def waiting(read):
        def counted(*arguments, **options):
            counts.waits += last_wait[0] != counts.calls  # reads with no pass between are one wait
            last_wait[0] = counts.calls
            return read(*arguments, **options)

        return counted

    # Rounding alone changes the fate of about 1 in 4,500 far survivors. On some machines the sample
    # draws that one, and the attack is rightly repeated on all. So it is counted here instead.
    far_breaks, is_beyond_chance = [], suite.Sample.breaks_beyond_chance

    def by_near_misses(few, broken):
        far_breaks.extend(np.flatnonzero(broken & few.drawn))
        return is_beyond_chance(few, broken & few.near)

    monkeypatch.setattr(suite.Sample, "breaks_beyond_chance", by_near_misses)
    monkeypatch.setattr(passes, "probe", counted_probe)
    for owner, names in {
        array_type: ("__array__", "__bool__", "__int__", "__float__", "block_until_ready"),
        jax: ("device_get", "block_until_ready"),
    }.items():
        for name in names:
            monkeypatch.setattr(owner, name, waiting(getattr(owner, name)))
    weights, bias, *_ = random_linear_case(10)
    images = random_pixels(10_000)
    labels = (images.reshape(-1, 2) @ weights + bias).argmax(axis=1)
    result = evaluate(typed(affine, weights, bias), images, labels, 0.08)
    monkeypatch.undo()

    exact = np.mean(worst_margins(weights, bias, images, labels, 0.08) > 0)
    assert 0.35 < exact < 0.55  # as for a robust CIFAR-10 model
    assert exact - 1e-4 <= result.worst_case <= exact + 0.003
    assert counts.passes["float32"] < 0.05 * counts.passes.total()
    assert len(far_breaks) <= 1
    assert 100 < counts.waits <= counts.calls / 20


def test_no_compiled_part_branches_as_a_gpu_would_wait_for_the_host_there(run, monkeypatch):
    texts = {}

    def noting(owner, name):
        function = getattr(owner, name)

        def call(*arguments):
            if name not in texts:
                texts[name] = function.lower(*arguments).as_text()
            return function(*arguments)

        monkeypatch.setattr(owner, name, call)

    for part in [(passes, "_traced_probe"), (pool, "start"), (pool, "advance"), (pool, "settle")]:
        noting(*part)
    run(scaled_l(), CENTRE, ZERO, 0.1, attacks=["apgd_t"])
    assert len(texts) == 4 and not any("stablehlo.case" in text for text in texts.values())


def test_the_batch_is_as_wide_as_the_memory_allows():
    def wide(factor):
        return lambda x: jnp.tanh(jnp.tile(x.reshape(len(x), -1), factor)).sum(1, keepdims=True)

    # A quarter of 16 GiB, over the 2**10 floats of an image times `factor`, kept once or twice.
    assert hardware.widest_batch(wide(2), (32, 32, 1)) == 1024
    assert hardware.widest_batch(wide(2**14), (32, 32, 1)) in (16, 32)
    assert hardware.widest_batch(wide(2**20), (32, 32, 1)) == 1


@pytest.mark.long
@pytest.mark.parametrize("epsilon", [0.1, 0.2, 0.3])
def test_it_ends_beside_the_exact_search_on_a_public_network(
    epsilon, mnist_path, mnist_weights_path
):
    from co_jax.data import load_dataset
    from co_jax.interop import load_weights
    from co_jax.models import MODELS

    data = load_dataset(str(mnist_path))
    model = load_weights(mnist_weights_path, Network(MODELS["mnist_cnn"]), (28, 28, 1))
    arguments = model, data.test_images[:1000] / np.float32(255), data.test_labels[:1000], epsilon
    fast, exact = (
        evaluate(*arguments, attacks="pgd_50_10,apgd_ce,apgd_t", search_precision=precision).counts
        for precision in ("bfloat16", "float32")
    )
    assert all(abs(fast[name] - exact[name]) <= 3 for name in exact)
