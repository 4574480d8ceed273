"""The product's programs compile for an H100, and hold none of the faults that `Plan` knows."""

import jax
import numpy as np
import pytest
from tabulate import tabulate

import co_jax
from co_jax import devices
from co_jax.attacks.deepfool import DeepFool
from co_jax.models import MODELS
from co_jax.network import Network
from co_jax.options.presets import METHODS, RECIPES
from co_jax.training.replay import zoom
from tests.gpu.h100 import Program, compiling

long = pytest.mark.long
on_one_and_four = pytest.mark.parametrize("count", [1, 4])
STEPS = {"step", "strong_step", "watch"}  # wholly in bfloat16
MONITOR = {"attack_batch", "attack_survivors", "recheck", "measure_sample"}
PASS = "_traced_probe"
SHAPES = {"mnist": (28, 28, 1), "digits": (8, 8, 1), "tiny_imagenet": (64, 64, 3)}
CLASSES = {"tiny_imagenet": 200, "imagenet100": 100}


def quick(names, *chosen):
    return [pytest.param(name, marks=() if name in chosen else long) for name in names]


def train(method="rs_fgsm_wo_proj", recipe="piecewise", examples=5000, tested=128, **settings):
    name, count = RECIPES[recipe].config.data, examples + tested
    shape, labels = SHAPES.get(name, (32, 32, 3)), np.arange(count) % CLASSES.get(name, 10)
    images = np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)
    data = images[:examples], labels[:examples], images[examples:], labels[examples:]
    return co_jax.train(method, recipe, data=data, epochs=1, progress=False, **settings)


def check(plans, *expected):
    assert set(expected) <= {plan.name for plan in plans}
    faults = [fault for plan in plans for fault in plan.faults(plan.name in STEPS)]
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)


def show(plans):
    def row(plan):
        convolutions = (f"{kind} × {images}" for kind, images in sorted(plan.convolutions))
        return plan.name, *plan.figures(), plan.memory / 1e9, ", ".join(convolutions)

    headers = "program", "kernels", "GB moved", "TFLOP", "least ms", "GB held", "convolutions"
    rows = [row(plan) for plan in plans if plan.convolutions]
    print("\nPlans for one H100, not timings:", tabulate(rows, headers, floatfmt=".2f"), sep="\n")


@pytest.mark.parametrize("count", quick([1, 4], 1))
def test_the_default_run_and_its_evaluation(count):
    with compiling(count) as plans:
        run = train(examples=50_000 // count, tested=2000)
        attacks = None if count == 1 else ["apgd_ce"]
        co_jax.evaluate(run, checkpoint="final", attacks=attacks, progress=False)
    if count == 1:
        show(plans)
    check(plans, "step", "watch", *MONITOR, PASS)
    for plan in plans:
        assert plan.options.get("xla_gpu_deterministic_ops") or not plan.convolutions, plan
    # Each device takes its share of the batch, in the fast precision and at the widest.
    assert {("bf16", 256 // count)} in [plan.convolutions for plan in plans if plan.name == "step"]
    widest = {("bf16", 1024 if count == 1 else 128)}
    assert widest in [plan.convolutions for plan in plans if plan.name == PASS]
    for plan in plans:  # these run thousands of times, so even a small sort would count
        if plan.name in ("step", PASS):
            assert not [each.source for each in plan.instructions if "sort" in each.target.lower()]


@on_one_and_four
def test_the_guard(count):
    with compiling(count, until="strong_step") as plans:
        train("fgsm", guard=True)
    check(plans, "strong_step")


@pytest.mark.parametrize(
    ("recipe", "count"),
    [("demo", 1), ("demo", 4), *(pytest.param("piecewise", n, marks=long) for n in (1, 4))],
)
def test_a_guarded_run_and_its_zoom(recipe, count):
    with compiling(count) as plans:
        run = train("fgsm", recipe, guard=True, measure=False)
        zoom(run, run.dataset(), 0, 1, every=run.steps_per_epoch, frames=2)
    check(plans, "step", "strong_step", "measure_sample", "_plane", "_logits_at")


def test_deepfool_on_many_images():
    network, images = Network(MODELS["preact_resnet18"]), np.zeros((2000, 32, 32, 3), np.float32)
    variables = jax.eval_shape(lambda: network.init(jax.random.key(0), (32, 32, 3)))
    search = Program(DeepFool("linf", rivals=9).__call__, compiler_options=devices.kernels(True))
    with compiling() as plans:
        search.lower(network.classifier(variables), images)
    check(plans)


@on_one_and_four
@pytest.mark.parametrize("recipe", quick(RECIPES, "sprint", "averaged", "imagenet100"))
def test_a_recipes_step(recipe, count):
    """The long ones have the default recipe's model or the demo's, which are compiled above."""
    with compiling(count, until="step") as plans:
        train(recipe=recipe, validation=100)
    check(plans, "step")


@long
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipes_monitor_and_evaluation(recipe):
    with compiling() as plans:
        co_jax.evaluate(train(recipe=recipe), checkpoint="final", progress=False)
    check(plans, *MONITOR, PASS)


@long
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_autoattack(norm):
    with compiling() as plans:
        run = train(norm=norm, epsilon=0.5 if norm == "l2" else None)
        co_jax.evaluate(run, checkpoint="final", attacks=["autoattack"], progress=False)
    check(plans, PASS)


@long
@pytest.mark.parametrize("model", MODELS)
def test_a_models_step(model):
    with compiling(until="step") as plans:
        train(model=model)
    check(plans, "step")


@pytest.mark.parametrize("method", quick(METHODS, "fgsm_mep"))
def test_a_methods_step(method):
    with compiling(until="step") as plans:
        train(method, examples=50_000)
    if method == "zero_grad":  # a quantile of each image's gradient is what defines it
        (fault,) = plans[-1].faults(is_bfloat16=True)
        assert "sort" in fault and "quantile" in fault
    else:
        check(plans, "step")
