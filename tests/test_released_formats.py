"""Every preset's configuration and checkpoint keys, and a study, as version 0.1.0 wrote them."""

import csv
import json
import shutil

import jax
import numpy as np
import pytest

from co_jax._core import settings
from co_jax.models import MODELS
from co_jax.options import make_config
from co_jax.options.classes import CLASSES
from co_jax.options.config import Config
from co_jax.options.presets import METHODS, PENALTIES, RECIPES
from co_jax.runs import checkpoints
from co_jax.runs.records import SavedConfig
from co_jax.runs.run import Run
from co_jax.training import train
from co_jax.training.trainer import Trainer
from tests import tiny
from tests.commands import command
from tests.runs import MODEL

HERE = tiny.ROOT / "tests"
PINS = [json.loads(line) for line in (HERE / "format_1_presets.jsonl").read_text().splitlines()]
QUICK = ("free", "sora", "mnist")  # two with state, and Adam


def opened(pin, path):
    header = json.loads((HERE / "format_1" / "config.json").read_text())
    (path / "config.json").write_text(json.dumps(header | {"config": pin["config"]}))
    return Run.open(path, model=None if pin["kind"] == "model" else MODEL)


def keys(tree):
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): f"{leaf.dtype}{list(leaf.shape)}"
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


@pytest.mark.parametrize("pin", PINS, ids=lambda pin: pin["name"])
def test_it_opens_as_todays_preset_with_the_same_keys(pin, tmp_path):
    config = opened(pin, tmp_path).config()
    assert keys(Trainer(config, tiny.dataset()).shapes.bare()) == pin["keys"]
    today = make_config(config.method_name, config.recipe)
    assert config.method == today.method and config.optimizer == today.optimizer


@pytest.mark.parametrize(
    "pin",
    [pytest.param(pin, marks=[pytest.mark.long] * (pin["name"] not in QUICK)) for pin in PINS],
    ids=lambda pin: pin["name"],
)
def test_it_resumes_from_a_checkpoint_with_those_keys(pin, tmp_path):
    run = opened(pin, tmp_path)
    trainer = Trainer(run.config(), tiny.dataset())
    # A step count of 2 with untouched weights is a state that no run from the seed passes through.
    begun = trainer.initial_state()._replace(step=trainer.seed.astype(np.int32) + 2)
    assert keys(begun.bare()) == pin["keys"]
    run.checkpoints.save(2, jax.device_get(begun.bare()), {"epoch_seconds": 0.0})
    train(run.config(), tmp_path, dataset=tiny.dataset())
    expected = checkpoints.digest(trainer.advance(begun, 2, 8).variables)
    assert run.summary()["weights_sha256"] == expected


def test_a_study_opens_whole_and_trains_nothing_again(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tiny.ROOT)
    folder = shutil.copytree(HERE / "format_1_study", tmp_path / "study")
    before = list(csv.DictReader((folder / "results.csv").open()))
    flags = ["--recipe=demo", "--methods=fgsm", "--model=examples/my_net.py:model", "--epochs=1"]
    flags += [
        "--set=model.hidden=1",
        "--set=measure=false",
        "--examples=8",
        "--attacks=fgsm,pgd_50_10",
    ]
    for name, *more in (["report"], ["sweep", *flags]):
        command(capsys, name, f"--workdir={folder}", *more)
        after = csv.DictReader((folder / "results.csv").open())
        assert [{key: row[key] for key in before[0]} for row in after] == before
    assert len(list(folder.glob("runs/*/evaluations/*.json"))) == 1


def test_every_class_of_a_preset_may_be_named_by_a_run():
    presets = [*METHODS.values(), *PENALTIES.values(), *MODELS.values()]
    presets += [recipe.config for recipe in RECIPES.values()]
    assert {type(node) for tree in presets for node in settings.nodes(tree)} <= {*CLASSES.values()}
    assert all(kind.__name__ == name for name, kind in CLASSES.items())
    assert list(SavedConfig.__annotations__) == settings.field_names(Config)
