"""The loop on the accelerator's code path: what it queues, compiles and computes in float32."""

import collections
import dataclasses
import functools
import logging
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from co_jax import devices, geometry
from co_jax.attacks import FGSM, RS_FGSM
from co_jax.attacks.deepfool import DeepFool
from co_jax.data import Dataset
from co_jax.data.batches import Selection
from co_jax.ops.keys import key_for
from co_jax.options import make_config
from co_jax.progress import Progress
from co_jax.runs.run import Run
from co_jax.training import loop, robustness
from co_jax.training.monitor import Monitor
from co_jax.training.trainer import Trainer
from tests import tiny
from tests.linear_models import CENTRE, model_l
from tests.runs import Watcher, monitored, results, trained
from tests.test_deepfool import curved
from tests.test_fast_search import shifted_when_fast, typed
from tests.test_geometry import KEY, batch_of

pytestmark = pytest.mark.usefixtures("accelerator_path")


def test_the_next_epoch_is_queued_before_a_row_is_read_and_the_weights_are_the_same(
    tmp_path, unbroken, monkeypatch
):
    queued, ahead, advance = [], [], Trainer.advance
    monkeypatch.setattr(Trainer, "advance", lambda *a: queued.append(a[-1]) or advance(*a))

    class Lead(Progress):
        def measured(self, rows):
            ahead.append(queued[-1] > rows[-1]["step"])

    config = tiny.config(precision="float32", search_precision="float32")
    assert results(trained(tmp_path, config, Lead())) == results(unbroken)
    assert ahead == [True, True, True, False]


@pytest.mark.parametrize("stop_at", [5, 7, 8])
def test_it_stops_and_resumes_to_the_same_rows(tmp_path, monkeypatch, stop_at):
    monkeypatch.setattr(loop, "BURST_SECONDS", 1e-9)
    config = tiny.config(checkpoint_seconds=0)
    stopped = trained(tmp_path / "stopped", config, Watcher(stop_at))
    assert stopped.checkpoints.steps()[-1] == stop_at + 1  # the burst that was queued already
    whole = trained(tmp_path / "whole", config)
    assert results(trained(stopped.path, config)) == results(whole)
    assert whole.metrics()[0]["search_precision"] == "bfloat16"


PASSES = collections.Counter()


def note(images):
    name, count = images.dtype.name, len(images)
    jax.debug.callback(lambda: PASSES.update({name: count}))


@jax.custom_vjp
def counted(images):
    note(images)
    return images


counted.defvjp(lambda x: (counted(x), None), lambda _, gradient: (note(gradient) or gradient,))


class Counted(nn.Module):
    """Notes its passes in evaluation mode by their type. It is linear, so DF² takes one step."""

    num_classes: int = 3
    dtype: object = jnp.float32

    @nn.compact
    def __call__(self, images, train):
        x = images.astype(self.dtype).reshape(len(images), -1)
        return nn.Dense(self.num_classes, dtype=self.dtype)(x if train else counted(x))


def test_under_3_percent_of_a_default_epochs_passes_are_in_float32(tmp_path):
    config = dataclasses.replace(make_config("rs_fgsm_wo_proj", epochs=1), model=Counted())
    data = tiny.dataset(train=50_000)
    PASSES.clear()
    loop.train(config, tmp_path, dataset=data)
    jax.effects_barrier()
    assert Run.open(tmp_path).metrics()[0]["pgd_accuracy"] > 0.3
    assert Trainer(config, data).program.network.module.dtype == jnp.bfloat16
    total = PASSES.total() + 5 * 192 * 256  # an attack's two passes, and a descent's three
    straggler = 2 * 16 * 50  # a chunk kept busy by an image on which DF² never converges
    assert PASSES["float32"] > 4 * 1000 and PASSES["float32"] + straggler < 0.03 * total


def test_nothing_is_compiled_twice_or_once_training_has_begun(tmp_path, caplog):
    class Marker(Progress):
        def started(self, step, last_step):
            before.extend(compiled())
            caplog.clear()

    def compiled():
        return re.findall(r"Finished XLA compilation of jit\((\S+)\)", caplog.text)

    before, config = [], tiny.config("rs_fgsm", "measure=true", epochs=3, validation=7)
    with jax.log_compiles(), caplog.at_level(logging.DEBUG, "jax"):
        trained(tmp_path, config, Marker())
    assert compiled() == []
    assert before.count("step") == before.count("attack_batch") == 1 and len(before) <= 10


def copies_of_the_network(lowered):
    """Its one product with 77 outputs stands once in each forward pass."""
    return len(re.findall(r"dot_general.*-> tensor<\d+x77x", lowered.as_text()))


class Marked(nn.Module):
    dtype: object = jnp.float32

    @nn.compact
    def __call__(self, images, train):
        x = nn.Dense(77, dtype=self.dtype)(images.reshape(len(images), -1))
        return jnp.tanh(x)[:, :3]


@pytest.mark.parametrize(
    ("precision", "copies"), [("float32", [4, 3, 1]), ("bfloat16", [5, 3, 2, 1])]
)
def test_the_monitor_holds_few_copies_of_the_network(precision, copies):
    config = tiny.config("rs_fgsm", "measure=true", search_precision=precision)
    trainer = Trainer(dataclasses.replace(config, model=Marked()), tiny.dataset())
    assert list(map(copies_of_the_network, Monitor(trainer).lowered())) == copies


def test_the_monitor_is_pgd_10_with_a_verdict_at_every_step(unbroken):
    classifier, data = unbroken.classifier("final"), tiny.dataset()
    examples, seed = Selection.of(data.train_images, data.train_labels).examples(), np.uint32(0)
    attack = functools.partial(robustness.attack_batch, "linf", RS_FGSM, 50, "float32")
    right = jax.jit(attack)(classifier, examples, seed, 0.15, 0).right
    batch, key = examples.batch(jnp.arange(50)), key_for(seed, 0, "monitor")
    clean = classifier(batch.images).argmax(1) == batch.labels
    survived = robustness.PGD_10.is_survived(key, classifier, batch, 0.15)
    stepped = batch.images + FGSM(key, classifier, batch, 0.15).delta
    assert 0 < survived.sum() < clean.sum()
    np.testing.assert_array_equal(right["clean_accuracy"], clean)
    np.testing.assert_array_equal(right["pgd_accuracy"], clean & survived)
    np.testing.assert_array_equal(
        right["fgsm_accuracy"], classifier(stepped).argmax(1) == batch.labels
    )


def test_a_cpu_spares_broken_images_and_gives_the_same_verdicts(unbroken, monkeypatch):
    classifier, data, passes = unbroken.classifier("final"), tiny.dataset(train=130), []
    examples = Selection.of(data.train_images, data.train_labels).examples()

    def counted(images):
        jax.debug.callback(lambda: passes.append(len(images)))
        return classifier(images)

    def attacked():
        passes.clear()
        attack = functools.partial(robustness.attack_batch, "linf", None, 130, "float32", counted)
        found = jax.device_get(jax.jit(attack)(examples, np.uint32(0), 0.15, 0))
        jax.effects_barrier()
        return found, sum(passes)

    whole, every_pass = attacked()
    monkeypatch.setenv("CO_JAX_ACCELERATOR_PATH", "0")
    with devices.assigned(jax.devices()[:1]):
        spared, fewer = attacked()
    survived = whole.right["pgd_accuracy"]
    assert 0 < survived.sum() < whole.right["clean_accuracy"].sum() and fewer < 0.9 * every_pass
    np.testing.assert_equal(spared.right, whole.right)
    np.testing.assert_allclose(spared.margins[survived], whole.margins[survived], atol=1e-5)


class ModelL(nn.Module):
    """In half precision its first logit is shifted, and its slope scaled."""

    shift: float = 0.0
    slope: float = 1.0
    dtype: object = jnp.float32

    @nn.compact
    def __call__(self, images, train):
        self.param("unused", nn.initializers.zeros, (1,))
        if self.dtype == jnp.float32:
            return model_l(images)
        fixed = jax.lax.stop_gradient(images)
        return model_l(fixed + self.slope * (images - fixed)).at[:, 0].add(self.shift)


@pytest.mark.parametrize(
    ("model", "is_repeated"),
    [(ModelL(shift=-1), False), (ModelL(shift=1), False), (ModelL(slope=-1), True)],
)
def test_the_monitor_is_right_though_half_precision_is_wrong(model, is_repeated):
    # At 19/255, model L loses the image at 127/255 and keeps that at 140/255.
    images = np.uint8([127] * 30 + [140] * 10).repeat(2).reshape(40, 1, 2, 1)
    data = Dataset(images, np.zeros(40, np.int32), images, np.zeros(40, np.int32), 2, ("a", "b"))
    config = tiny.config("fgsm", validation=0, epsilon=19 / 255, standardize=False)
    trainer = Trainer(dataclasses.replace(config, model=model), data)
    row = monitored(trainer, trainer.initial_state())
    assert (row["clean_accuracy"], row["fgsm_accuracy"], row["pgd_accuracy"]) == (1, 0.25, 0.25)
    assert row["repeated_in_float32"] == is_repeated and row["strong_attack_accuracy"] == 0.25


class Saturated(nn.Module):
    """Model L, scaled up to where the cross-entropy has no gradient for PGD to follow."""

    @nn.compact
    def __call__(self, images, train):
        self.param("unused", nn.initializers.zeros, (1,))
        return 4000 * model_l(images)


@pytest.mark.parametrize("count", [40, 1000])
def test_the_strong_attack_finds_what_pgd_10_misses(count):
    # At 19/255, model L loses the image at 127/255 and keeps that at 140/255.
    images = np.resize(np.uint8([127, 127, 127, 140]), count).repeat(2).reshape(count, 1, 2, 1)
    labels = np.zeros(count, np.int32)
    config = tiny.config("fgsm", validation=0, epsilon=19 / 255, standardize=False)
    data = Dataset(images, labels, images, labels, 2, ("a", "b"))
    trainer = Trainer(dataclasses.replace(config, model=Saturated()), data)
    row = monitored(trainer, trainer.initial_state())
    assert row["pgd_accuracy"] > 0.7 and (row["monitored_images"], row["chance"]) == (count, 1)
    error = abs(row["strong_attack_accuracy"] - 0.25)
    assert error < 1e-9 if count <= 64 else error < 2 * row["strong_attack_accuracy_error"] < 0.15


@pytest.mark.parametrize("shift", [-0.02, -0.4, np.nan])
def test_close_calls_along_a_ray_are_taken_again_in_float32(shift):
    measure = jax.jit(geometry.measure, static_argnames=("attack", "search_precision"))
    # FGSM's ray crosses the boundary at 0.714, and in half precision before 0.7.
    arguments = KEY, typed(shifted_when_fast, shift), batch_of([CENTRE] * 4, [0] * 4), 0.1, FGSM
    fast, exact = (measure(*arguments, precision) for precision in ("bfloat16", "float32"))
    assert (fast["fgsm_ray_0.7"], fast["fgsm_ray_0.8"]) == (1, 0)
    names = [name for name in exact if "_ray_" in name or name == "distortion"]
    np.testing.assert_array_equal(*([each[name] for name in names] for each in (fast, exact)))


def test_deepfool_takes_wider_chunks_to_the_same_end(monkeypatch):
    widths = set()
    images = np.random.default_rng(0).uniform(0.62, 1, (800, 2)).astype(np.float32)
    wide = DeepFool()(lambda x: widths.add(len(x)) or curved(x), images)
    monkeypatch.setenv("CO_JAX_ACCELERATOR_PATH", "0")
    narrow = DeepFool()(curved, images)
    assert max(widths) == 100 and wide.converged.all()
    np.testing.assert_array_equal(wide.steps, narrow.steps)
    np.testing.assert_allclose(wide.delta, narrow.delta, atol=1e-6)
