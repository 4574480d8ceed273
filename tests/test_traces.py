"""A call computes what the code says now, and that is never taken for what was saved."""

import dataclasses
import json
import os

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import co_jax
from co_jax.attacks import SignStep
from co_jax.errors import UserError
from co_jax.methods import Adversarial
from co_jax.options import make_config
from co_jax.runs.evaluations import load_evaluations
from co_jax.runs.formats import changed_traces
from co_jax.traces import trace_digest
from co_jax.training.trainer import Trainer
from examples import my_search
from tests import tiny

ARRAYS = tuple(tiny.arrays().values())
SMALL = {"epochs": 2, "data": ARRAYS, "progress": False}
SMALL["overrides"] = ["batch_size=12", "measure=false", "audit=false"]
QUICK = {"attacks": ["fgsm"], "progress": False}


def setting(name):
    """The source says nothing of the environment."""
    return float(os.environ.get(f"TEST_{name}", 1))


@jax.jit
def gained(x):
    return setting("GAIN") * x


class Net(nn.Module):
    @nn.compact
    def __call__(self, images):
        start = nn.initializers.normal(0.1 * setting("START"))
        return gained(nn.Dense(3, kernel_init=start)(images.reshape(len(images), -1)))


@dataclasses.dataclass(frozen=True)
class Step(SignStep):
    def heading(self, key, gradient):
        return setting("HEADING") * jnp.sign(gradient)


RULE = optax.adam(lambda step: 0.05 * setting("RATE"))
OWN = {"model": Net(), "optimizer": RULE}


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("GAIN", "model"),
        ("START", "initialiser"),
        ("HEADING", "training step"),
        ("RATE", "training step"),
    ],
)
def test_a_changed_setting_trains_and_is_named(name, part, monkeypatch):
    def trained():
        config = make_config(Adversarial(Step()), "demo", batch_size=12, audit=False, **OWN)
        trainer = Trainer(config, tiny.dataset())
        state = trainer.advance(trainer.initial_state(), 0, 2)
        return trainer.traces, np.asarray(state.variables["params"]["Dense_0"]["kernel"])

    traces, weights = trained()
    monkeypatch.setenv(f"TEST_{name}", "-1")
    changed, other = trained()
    assert changed_traces(traces, changed) == [part] and (weights != other).any()


def test_a_run_and_its_evaluations(tmp_path, monkeypatch):
    def train(**more):
        return co_jax.train("fgsm", "demo", epsilon=0.05, workdir=tmp_path, **OWN, **SMALL, **more)

    before = co_jax.evaluate(run := train(), **QUICK).accuracy["clean"]
    monkeypatch.setenv("TEST_GAIN", "-1")
    for call in (train, lambda: co_jax.evaluate(run, **QUICK)):
        with pytest.raises(UserError, match="Your model's code is not what"):
            call()
    accepted = co_jax.Run.open(tmp_path, data=ARRAYS, edited_code="accept", **OWN)
    assert co_jax.evaluate(accepted, **QUICK).accuracy["clean"] < 0.2 < 0.8 < before
    assert [each.result.accuracy["clean"] for each in load_evaluations(tmp_path)] == [before]

    header = json.loads((tmp_path / "config.json").read_text())
    header["traces"]["tracer"] = "before an upgrade"
    (tmp_path / "config.json").write_text(json.dumps(header))
    assert train().traces["model"] != header["traces"]["model"]  # the source decided


def test_a_sweep(tmp_path, monkeypatch):
    def clean(**more):
        given = {"methods": ["fgsm"], "epsilons": [0.05], "recipe": "demo", "workdir": tmp_path}
        return co_jax.sweep(**given | OWN | SMALL | QUICK | more).rows()[0]["clean"]

    before = clean()
    monkeypatch.setenv("TEST_RATE", "-1")
    with pytest.raises(UserError, match="training step's code is not what"):
        clean()
    assert clean(edited_code="retrain") < 0.5 < 0.8 < before
    monkeypatch.delenv("TEST_RATE")
    assert clean() == before and len([*tmp_path.glob("runs/*")]) == 2


def test_a_plain_function_and_a_search(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Scaled(type(my_search.search)):
        def update(self, state, ball, *rest):
            moved = super().update(state, ball, *rest).point
            return state._replace(point=ball.centre + setting("REACH") * (moved - ball.centre))

    def model(x):
        return setting("GAIN") * jnp.stack([x.mean((1, 2, 3)) - 0.5, jnp.zeros(len(x))], axis=1)

    def figures():
        images, labels = np.full((2, 4, 4, 1), 0.55, np.float32), np.zeros(2, int)
        result = co_jax.evaluate(model, images, labels, 0.1, attacks=[Scaled()], progress=False)
        return result.accuracy["clean"], result.worst_case

    assert figures() == (1, 0)
    monkeypatch.setenv("TEST_REACH", "0")
    assert figures() == (1, 1)
    monkeypatch.setenv("TEST_GAIN", "-1")
    assert figures() == (0, 0)


def test_constants_count_however_deep_they_lie():
    def digest(last):
        table = np.append(np.zeros(999), last)
        inner = jax.jit(lambda x: jax.lax.cond(x > 0, lambda: (x * table).sum(), lambda: x))
        return trace_digest(inner, 1.0)

    assert digest(1) == digest(1) != digest(2)


class DrawnByNumPy(nn.Module):
    @nn.compact
    def __call__(self, images):
        layer = nn.Dense(3, kernel_init=lambda _, shape, *__: np.float32(np.random.rand(*shape)))
        return layer(images.reshape(len(images), -1))


def test_an_initialiser_that_never_repeats_is_no_edit():
    config = make_config("fgsm", "demo", model=DrawnByNumPy(), batch_size=12)
    assert not changed_traces(*(Trainer(config, tiny.dataset()).traces for _ in range(2)))
