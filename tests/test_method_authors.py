"""Features, teachers and the examples, against loops written by hand in Flax.

Each batch is the whole training set, and no attack draws a start, so that order does not matter.
"""

import dataclasses
import signal
import typing

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, traverse_util

import co_jax
from co_jax import settings
from co_jax.attacks import FGSM, SignStep
from co_jax.errors import UserError
from co_jax.interop import export
from co_jax.methods import Adversarial
from co_jax.models import ViT
from co_jax.network import Network
from co_jax.options import make_config
from co_jax.options.user_code import import_attribute
from co_jax.runs.run import Run
from co_jax.studies.plan import make_plan
from co_jax.training.monitor import Monitor
from co_jax.training.trainer import Trainer, method_passes
from tests import tiny
from tests.runs import MODEL, trained
from tests.test_flax_loops import DATA, IMAGES, KEY, PLAIN, STEPS, assert_close, flat, loss_of

RULE = optax.sgd(0.1, 0.9)


def example(name):
    return import_attribute(f"{tiny.ROOT}/examples/{name}")


Distillation = example("distillation.py:Distillation")


class Linen(nn.Module):
    @nn.compact
    def __call__(self, images, train, with_features=False):
        x = nn.Dense(8, False, name="body")(flat(images))
        features = nn.BatchNorm(not train, momentum=0.5, name="norm")(x)
        logits = nn.Dense(3, name="head")(nn.tanh(features))
        return (logits, features) if with_features else logits


class NNX(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.body = nnx.Linear(32, 8, use_bias=False, rngs=rngs)
        self.norm, self.head = (
            nnx.BatchNorm(8, momentum=0.5, rngs=rngs),
            nnx.Linear(8, 3, rngs=rngs),
        )

    def __call__(self, images):
        return self.head(nnx.tanh(self.norm(self.body(flat(images)))))


def ends(method, model, *overrides, **fields):
    """The trainer, and its state before and after."""
    fields = {"optimizer": RULE, "epsilon": tiny.EPSILON, **PLAIN} | fields
    trainer = Trainer(make_config(method, "demo", model=model, overrides=overrides, **fields), DATA)
    state = trainer.initial_state()
    first = jax.tree.map(np.array, state)
    return trainer, first, trainer.advance(state, 0, STEPS)


def nested(variables):
    """An NNX module's, as those of `Linen`."""
    if "body.kernel" not in variables["params"]:
        return variables
    return {kind: traverse_util.unflatten_dict(each, sep=".") for kind, each in variables.items()}


def by_hand(variables, loss, rule=RULE):
    """`loss` takes the variables, and also gives the new statistics."""

    @jax.jit
    def step(variables, state):
        params = variables["params"]
        gradients, others = jax.grad(lambda p: loss(variables | {"params": p}), has_aux=True)(
            params
        )
        updates, state = rule.update(gradients, state, params)
        return variables | others | {"params": optax.apply_updates(params, updates)}, state

    state = rule.init(variables["params"])
    for _ in range(STEPS):
        variables, state = step(variables, state)
    return variables


def forward(variables, images):
    return Linen().apply(variables, images, True, True, mutable="batch_stats")


def stepped(loss):
    """The images after FGSM's step up `loss`."""
    heading = jnp.sign(jax.grad(loss)(IMAGES))
    return jax.lax.stop_gradient(jnp.clip(IMAGES + tiny.EPSILON * heading, 0, 1))


@dataclasses.dataclass(frozen=True)
class FeatureAttack:
    direction: typing.Any

    def __call__(self, key, classifier, batch, epsilon):
        def along(images):
            return jnp.sum(jnp.sin(classifier.intermediates(images)["norm"] @ self.direction))

        gradient = jax.grad(along)(batch.images)
        delta = FGSM.advance(0, jnp.sign(gradient), batch.images, epsilon)
        return co_jax.types.Perturbation(delta, 0 * delta, classifier(batch.images), gradient)


@dataclasses.dataclass(frozen=True)
class FeatureLoss:
    attack: FeatureAttack

    def init(self, task):
        return self.attack.direction  # the step uses its state up, and must leave the field whole

    def step(self, key, learner, state, batch, epsilon):
        attacked = batch.images + self.attack(key, learner.classifier, batch, epsilon).delta

        def penalty(classifier, _):
            here, there = (classifier.intermediates(x)["norm"] for x in (batch.images, attacked))
            size = sum(jnp.sum(x**2) for x in jax.tree.leaves(classifier.variables["params"]))
            return jnp.mean((here - there) ** 2) + 0.01 * size, None

        learner, descent = learner.descend(attacked, batch.labels, penalty)
        return learner, state, descent.statistics


DIRECTION = np.linspace(-1, 1, 8)


@pytest.mark.parametrize("model", [Linen(), NNX()], ids=["linen", "nnx"])
def test_an_attack_and_a_loss_on_features_and_weights(model):
    def loss(variables):
        attacked = stepped(lambda x: jnp.sin(forward(variables, x)[0][1] @ DIRECTION).sum())
        (logits, there), others = forward(variables, attacked)
        gap = jnp.mean((forward(variables, IMAGES)[0][1] - there) ** 2)
        size = optax.tree.norm(variables["params"], squared=True)
        return loss_of(logits) + gap + 0.01 * size, others

    trainer, first, last = ends(FeatureLoss(FeatureAttack(DIRECTION)), model)
    assert_close(nested(last.variables), by_hand(nested(first.variables), loss))
    # The attack's three, the descent's two, and two for each reading of the features.
    assert method_passes(trainer.program, trainer.shapes) == 9


def teacher(seed=1):
    network = Network(Linen(), (0.5,), (0.25,))
    return network.classifier(network.init(jax.random.key(seed), tiny.SHAPE))


def test_a_teacher():
    def loss(variables):
        attacked = stepped(lambda x: loss_of(forward(variables, x)[0][0]))
        (logits, _), others = forward(variables, attacked)
        taught = Linen().apply(teacher().variables, (IMAGES - 0.5) / 0.25, False)
        logs = jax.nn.log_softmax(logits / 4)
        return 16 * optax.kl_divergence(logs, jax.nn.softmax(taught / 4)).mean(), others

    _, first, last = ends(Distillation(teacher(), FGSM), Linen())
    assert_close(last.variables, by_hand(first.variables, loss))
    assert last.method is None


def test_a_fields_arrays_are_arguments_of_every_program_and_name_the_run():
    def programs(direction):
        config = make_config(Adversarial(FeatureAttack(direction)), "demo", model=Linen(), **PLAIN)
        trainer = Trainer(config, DATA)
        lowered = [next(trainer.lowered(False)), next(Monitor(trainer).lowered())]
        return [each.as_text() for each in lowered]

    assert programs(DIRECTION) == programs(2 * DIRECTION)
    methods = [Distillation(teacher(seed)) for seed in (1, 2, 1)]
    plan = make_plan(methods=dict(zip("abc", methods, strict=True)), recipe="demo")
    first, other, same = (tasks[0].settings["method"] for tasks in plan.tasks)
    assert first == same != other and first["teacher"].startswith("arrays of digest")
    assert len(make_plan(methods=methods, recipe="demo").tasks) == 2
    changed = make_config(methods[0], overrides=["method.temperature=2"]).method
    assert (changed.temperature, changed.teacher is methods[0].teacher) == (2, True)
    assert settings.from_plain(settings.to_plain(changed), methods[2], {}).temperature == 2
    with pytest.raises(UserError, match="yours holds others"):
        settings.from_plain(first, methods[1], {})


def test_the_generator_climbs_the_loss_from_a_start_that_the_seed_draws():
    method = example("generator.py:method")
    trainer, first, last = ends(method, Linen(), optimizer=optax.set_to_zero())

    def at_start(weights):
        start = tiny.EPSILON * method.generator(2).apply(weights, IMAGES)
        return -24 * loss_of(forward(first.variables, IMAGES + start)[0][0]), {}

    expected = by_hand(first.method["weights"], at_start, optax.adam(method.rate))
    assert_close(last.method["weights"], expected)
    other = trainer.compiled.init(trainer.seed + 1, trainer.held_out, [], None).method["weights"]
    assert optax.tree.norm(optax.tree.sub(other, first.method["weights"])) > 0.1


def test_each_images_state_is_read_back_without_the_methods_code(tmp_path):
    trained(tmp_path, tiny.config(example("per_example.py:method"), "batch_size=42", epochs=1))
    run = Run.open(tmp_path)
    shares = run.method_state()
    assert np.isclose(shares, 0.5).sum() == 8  # those held out
    assert np.isclose(shares, 0.6).sum() == round(42 * run.metrics()[0]["train_accuracy"])


def test_fare_keeps_to_the_pretrained_encoder_and_reads_no_labels(tmp_path):
    network = Network(ViT(num_classes=3, width=8, depth=1, heads=2, patch_size=2))
    original = network.classifier(jax.jit(lambda: network.init(KEY, tiny.SHAPE))())
    export(network, original.variables, tiny.SHAPE, tmp_path)
    method, file = example("fare.py:method"), tmp_path / "model.safetensors"
    config = make_config(method, "demo", model="vit", weights=file, optimizer=RULE, **PLAIN)
    ended = []
    for labels in (DATA.train_labels, DATA.train_labels[::-1]):
        trainer = Trainer(config, dataclasses.replace(DATA, train_labels=labels))
        ended.append(trainer.advance(trainer.initial_state(), 0, 2))
    assert_close(ended[0].method.variables, original.variables)
    np.testing.assert_equal(*jax.device_get([each.variables for each in ended]))
    assert ended[0].totals["penalty"] > 0
    assert optax.tree.norm(optax.tree.sub(ended[0].variables, original.variables)) > 0


@pytest.mark.parametrize("name", ["distillation", "generator", "per_example", "fare"])
def test_an_example_is_short_and_uses_no_private_name(name):
    text = (tiny.ROOT / "examples" / f"{name}.py").read_text("utf-8")
    assert len(text.splitlines()) < 50 and "._" not in text


# It dies in the second epoch, once a checkpoint from within that one is on the disk.
STUDENT = """
import os, signal, sys
from co_jax import devices
from co_jax.progress import Progress
from co_jax.runs.run import Run
from co_jax.training import loop
from tests import runs, tiny
from tests.test_method_authors import student

class Killer(Progress):
    def advanced(self, step):
        if step == 7:
            run = Run.open(sys.argv[1])
            tiny.wait_for(lambda: run.metrics() and {5, 6} & {*run.checkpoints.steps()})
            os.kill(os.getpid(), signal.SIGKILL)

devices.configure()
loop.BURST_SECONDS = 1e-9
runs.trained(sys.argv[1], student(sys.argv[2]), Killer())
"""


def student(extra, seed=1):
    method = Distillation(teacher(seed), SignStep())
    return tiny.config(method, "checkpoint_seconds=0", epochs=3, extra_data=extra)


def test_a_run_with_extra_data_and_a_teacher_is_killed_and_resumes(tmp_path):
    extra, path = tiny.extra_file(tmp_path / "extra.npz"), tmp_path / "killed"
    unbroken = trained(tmp_path / "unbroken", student(extra))
    tiny.finish(tiny.start("-c", STUDENT, path, extra), -signal.SIGKILL)
    assert len(Run.open(path).metrics()) == 1
    with pytest.raises(UserError, match=r"method\.teacher: "):
        trained(path, student(extra, seed=2))
    resumed = trained(path, student(extra))
    assert resumed.summary()["weights_sha256"] == unbroken.summary()["weights_sha256"]
    assert resumed.checkpoints.load(12).arrays.keys() == {
        "step",
        "variables",
        "optimizer",
        "totals",
    }
    again = Run.open(path, student(extra).method, MODEL)
    assert again.config().method_key == student(extra).method_key


@pytest.mark.parametrize("extra_loss", [lambda _, z: z.mean(), lambda _, z: (z[:, 0], None)])
def test_an_extra_loss_of_another_form_is_explained(extra_loss):
    learner, batch = tiny.learner(), tiny.batch()
    with pytest.raises(UserError, match="one number for the batch"):
        jax.eval_shape(lambda: learner.descend(batch.images, batch.labels, extra_loss))


def test_a_teacher_is_known_by_its_normalisation_too():
    @dataclasses.dataclass(frozen=True)
    class Holder:
        teacher: object

    variables = Network(tiny.Tiny()).init(jax.random.key(0), tiny.SHAPE)
    first, same, other = (
        settings.to_plain(Holder(Network(tiny.Tiny(), (mean,)).classifier(variables)))
        for mean in (0.0, 0.0, 0.5)
    )
    assert first == same != other
