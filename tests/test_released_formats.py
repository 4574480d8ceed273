"""Every preset's configuration and checkpoint keys, and studies, as releases wrote them."""

import json
import shutil

import jax
import numpy as np
import optax
import pytest

import co_jax
from co_jax import settings
from co_jax.data.batches import hold_out
from co_jax.metrics import SINCE_FORMAT_5
from co_jax.models import MODELS
from co_jax.options import make_config
from co_jax.options.classes import CLASSES
from co_jax.options.presets import METHODS, PENALTIES, RECIPES
from co_jax.options.user_code import find_optimizer
from co_jax.runs import checkpoints
from co_jax.runs.migrations import upgraded
from co_jax.runs.run import Run
from co_jax.training import train
from co_jax.training.trainer import Trainer
from tests import tiny
from tests.commands import command
from tests.nnx_net import Small
from tests.runs import MODEL
from tests.test_sweep import forbid_work, rows

HERE = tiny.ROOT / "tests"
PINS = [json.loads(line) for line in (HERE / "format_1_presets.jsonl").read_text().splitlines()]
for pin in PINS:  # a method's table now has rows for the 8 held-out images too
    pin["keys"] = {name: kind.replace("[42", "[50") for name, kind in pin["keys"].items()}
QUICK = ("free", "sora", "mnist")  # two with state, and Adam


def opened(pin, path):
    header = json.loads((HERE / "format_1" / "config.json").read_text())
    (path / "config.json").write_text(json.dumps(header | {"config": pin["config"]}))
    return Run.open(path, model=None if pin["kind"] == "model" else MODEL)


def keys(tree):
    """Less the totals that a checkpoint may lack."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): f"{leaf.dtype}{list(leaf.shape)}"
        for path, leaf in jax.tree.leaves_with_path(tree)
        if not any(name in jax.tree_util.keystr(path) for name in SINCE_FORMAT_5)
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
    totals = {name: sum_ for name, sum_ in begun.totals.items() if name not in SINCE_FORMAT_5}
    saved = jax.device_get(begun.bare()._replace(totals=totals))
    run.checkpoints.save(2, saved, {"epoch_seconds": 0.0})
    train(run.config(), tmp_path, dataset=tiny.dataset())
    expected = checkpoints.digest(trainer.advance(begun, 2, 8).variables)
    assert run.summary()["weights_sha256"] == expected
    if "abnormal_share" in begun.totals:
        assert [row["abnormal_share"] is None for row in run.metrics()] == [True, False]


STUDY_FLAGS = {
    "format_1_study": ["--methods=fgsm"],
    "format_4_study": ["--methods=Ours=rs_fgsm,fgsm", "--set=Ours:method.attack.step=0.5"],
}


@pytest.mark.parametrize("study", STUDY_FLAGS)
def test_a_study_opens_whole_and_does_nothing_twice(study, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tiny.ROOT)
    forbid_work(monkeypatch, "evaluate_checkpoint")
    monkeypatch.setattr(Trainer, "advance", lambda *_: pytest.fail("it trained"))
    folder = shutil.copytree(HERE / study, tmp_path / "study")
    before, runs = rows(folder), sorted(folder.glob("runs/*"))
    flags = ["--recipe=demo", "--model=examples/my_net.py:model", "--epochs=1", "--examples=8"]
    flags += ["--set=model.hidden=1", "--set=measure=false", "--attacks=fgsm,pgd_50_10"]
    for name, *more in (["report"], ["sweep", *flags, *STUDY_FLAGS[study]]):
        (folder / "results.csv").unlink()
        command(capsys, name, f"--workdir={folder}", *more)
        assert [{key: row[key] for key in before[0]} for row in rows(folder)] == before
    assert sorted(folder.glob("runs/*")) == runs
    assert "<img" in (folder / "report.html").read_text()
    for path in runs:
        run = Run.open(path, model="examples/my_net.py:model")
        saved = json.loads((HERE / study / "runs" / path.name / "summary.json").read_text())
        assert checkpoints.digest(run.classifier("final").variables) == saved["weights_sha256"]


def test_every_class_of_a_preset_may_be_named_by_a_run():
    presets = [*METHODS.values(), *PENALTIES.values(), *MODELS.values()]
    presets += [recipe.config for recipe in RECIPES.values()]
    assert {type(node) for tree in presets for node in settings.nodes(tree)} <= {*CLASSES.values()}
    assert all(kind.__name__ == name for name, kind in CLASSES.items())


# The call that wrote it, with ATAS's table of priors, a guard, and Optax's state for an NNX module.
PER_IMAGE = {"model": Small(), "optimizer": optax.adam(0.01), "epsilon": 0.05, "epochs": 4}
PER_IMAGE |= {"batch_size": 12, "validation": 8, "measure": False, "guard": True}
PER_IMAGE |= {"overrides": ["guard.every=3"]}


def test_a_guarded_folder_of_format_4_has_the_summary_that_its_release_wrote():
    path = HERE / "format_4_per_image"
    saved = json.loads((path / "summary.json").read_text())
    assert Run.open(path).summary()["guard"] == saved["guard"] and saved["guard"]["strong_batches"]


def test_each_image_of_format_4_keeps_its_row_and_atas_its_steps(tmp_path):
    path, data = shutil.copytree(HERE / "format_4_per_image", tmp_path / "run"), tiny.dataset()
    config = make_config("atas", "demo", **PER_IMAGE)
    saved = Run.open(path).checkpoints.load(8)
    state, trained = Trainer(config, data).restore(saved), hold_out(data, 8)[0].positions
    for ours, theirs in [
        (state.method, saved.arrays["method"]),
        (state.guard.sound["method"], saved.arrays["guard"]["sound"]["method"]),
    ]:
        assert theirs["prior"].any() and (ours.prior[trained] == theirs["prior"]).all()
    momentum = saved.arrays["optimizer"]["0"]["mu"]["layers.0.kernel"]
    assert (state.optimizer[0].mu["layers"][0]["kernel"] == momentum).all()
    for _ in range(2):  # an upgrade of Optax may change the optimiser's digest
        assert train(config, path, dataset=data, edited_code="accept") == "finished"
    run = Run.open(path, model=Small())
    assert run.config().method.unit is None and len(run.metrics()) == 4


def test_a_studys_row_keeps_the_atas_of_format_4_for_all_its_seeds(tmp_path):
    header = shutil.copytree(HERE / "format_4_per_image", tmp_path / "runs/old") / "config.json"
    saved = json.loads(header.read_text())
    saved["config"]["optimizer"]["digest"] = find_optimizer(PER_IMAGE["optimizer"]).digest
    header.write_text(json.dumps(saved))  # as under any version of Optax
    given = {name: PER_IMAGE[name] for name in ("model", "optimizer", "epochs", "guard")}
    given["overrides"] = ["batch_size=12", "validation=8", "measure=false", "guard.every=3"]
    given |= {"recipe": "demo", "data": tiny.dataset(), "attacks": ["fgsm"], "progress": False}
    table = co_jax.sweep(methods=["atas"], epsilons=[0.05], seeds=2, workdir=tmp_path, **given)
    runs = [Run.open(tmp_path / row["run"]) for row in table.rows()]
    assert runs[0].path.name == "old" and len([*tmp_path.glob("runs/*")]) == 2
    assert {run.settings["method"]["unit"] for run in runs} == {None}


def test_a_table_that_was_sized_by_hand_is_rearranged_too():
    """It has a row for every image already, so only the checkpoint's format tells."""
    arrays, positions = {"method": np.array([10, 20, 0])}, (np.array([0, 2]), np.array([1]))
    for notes, wanted in [({}, [10, 0, 20]), ({"format_version": 5}, [10, 20, 0])]:
        found = upgraded(checkpoints.Checkpoint(arrays, notes), arrays, *positions)
        assert found["method"].tolist() == wanted
