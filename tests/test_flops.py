"""`training_flops` against counts by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import co_jax
from co_jax import costs
from co_jax.data.dataset import from_arrays
from co_jax.models.convolution import convolve
from co_jax.options import make_config
from co_jax.runs.history import History
from co_jax.training.trainer import StepLog, Trainer
from tests import tiny

# Tiny has a dense layer at each of 16 pixels, and then one on them all.
FIRST, PASS = 2 * 16 * 2 * 4, 2 * 16 * 2 * 4 + 2 * 64 * 3


def flops(function, *shapes):
    return costs.flops(jax.make_jaxpr(function)(*map(jnp.ones, shapes)))


def plain(image, kernel, stride, padding):
    layout = "NHWC", "HWIO", "NHWC"
    pads = [(padding,) * 2] * 2
    return jax.lax.conv_general_dilated(
        image, kernel, (stride,) * 2, pads, dimension_numbers=layout
    )


@pytest.mark.parametrize("form", [plain, convolve])
@pytest.mark.parametrize(
    ("size", "stride", "padding", "side"), [(8, 1, 1, 8), (8, 2, 1, 4), (8, 1, 0, 6), (2, 1, 1, 2)]
)
def test_a_convolution_and_each_of_its_gradients_cost_the_same(form, size, stride, padding, side):
    def three(image, kernel):
        output, pull_back = jax.vjp(lambda *both: form(*both, stride, padding), image, kernel)
        return pull_back(output)

    assert flops(three, (2, size, size, 5), (3, 3, 5, 7)).least == 3 * 2 * (2 * side**2 * 7) * 45


def test_loops_and_branches_count_as_they_run_and_unused_work_not_at_all():
    def work(x):
        _ = x @ x
        x = jax.lax.fori_loop(0, 5, lambda _, y: y @ y, x)
        return jax.lax.cond(x.sum() > 0, lambda: x @ x @ x, lambda: x @ x)

    cost = flops(work, (4, 4))
    assert (cost.least, cost.given([0.25])) == (6 * 128, 6.25 * 128)


@pytest.mark.parametrize(
    ("method", "means", "for_an_image"),
    [
        ("standard", {}, 3 * PASS - FIRST),  # nothing needs the input's gradient
        ("rs_fgsm", {}, 5 * PASS),
        ("pgd", {}, 23 * PASS),
        # Every 20th batch PGD-10 and its verdict check the 8 held-out images.
        ("switch_to_pgd", {"pgd_share": 0.25}, (5 + 18 / 4 + 21 * 8 / 12 / 20) * PASS),
    ],
)
def test_a_methods_epoch(method, means, for_an_image):
    trainer = Trainer(tiny.config(method), tiny.dataset())
    assert trainer.flops(StepLog({}, None, None), means) == round(48 * for_an_image)


def test_sprint_counts_five_passes_and_muons_products():
    images = np.random.default_rng(0).integers(0, 256, (512, 32, 32, 3), np.uint8)
    labels = np.arange(512)
    config = make_config("rs_fgsm_wo_proj", "sprint", validation=256, overrides=["model.width=8"])
    trainer = Trainer(config, from_arrays((images, labels % 10), (images[:10], labels[:10])))
    # Each kernel's inputs and outputs, and the pixels at which it is applied.
    hidden = [(72, 8, 256)] * 2 + [(8, 16, 64), (72, 16, 64), (144, 16, 64)]
    hidden += [(16, 32, 16), (144, 32, 16), (288, 32, 16)]
    a_pass = sum(2 * i * o * pixels for i, o, pixels in [(48, 8, 256), *hidden, (32, 10, 1)])
    muon = sum(4 * (4 * min(i, o) * i * o + 2 * min(i, o) ** 3) for i, o, _ in hidden)
    assert trainer.flops(StepLog({}, None, None), {}) == 256 * 5 * a_pass + muon


def test_a_guarded_runs_summary_counts_its_audits(tmp_path):
    given = {"model": "tests.tiny:Tiny", "data": tiny.dataset(), "validation": 8, "epsilon": 0.05}
    overrides = [*tiny.SETTINGS, "guard.every=3", "guard.threshold=none"]
    run = co_jax.train("fgsm", epochs=1, guard=True, overrides=overrides, workdir=tmp_path, **given)
    # Two of the four batches are audits: PGD-5, the descent, FGSM, and two sets of logits.
    audit = (10 + 3 + 2 + 2) * PASS - FIRST
    assert run.summary()["training_flops"] == 12 * (2 * audit + 2 * 5 * PASS)


def test_a_run_that_an_older_version_began_has_no_count():
    rows = [{"epoch": 1, "step": 1}, {"epoch": 2, "step": 2, "training_flops": 7}]
    seen = {"clean_accuracy": 1, "pgd_accuracy": 1, "fgsm_accuracy": 1}
    history = History(row | seen | {"monitored_images": 100, "chance": 0.1} for row in rows)
    settings = {"epochs": 2, "guard": None, "stop_on_collapse": False, "validation": 1}
    assert history.summary(settings)["training_flops"] is None
