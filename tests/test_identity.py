"""A run, a sweep's row and a saved evaluation know which code made them."""

import csv
import dataclasses
import json
import shutil
import sys
from pathlib import Path

import flax.linen as nn
import numpy as np
import pytest

from co_jax.attacks import N_FGSM, SignStep
from co_jax.methods import Adversarial, GradAlign
from co_jax.models import MODELS
from co_jax.options import make_config, user_code
from co_jax.options.presets import METHODS
from co_jax.options.resolve import truly_named
from co_jax.runs.evaluations import load_evaluations
from co_jax.runs.run import Run
from co_jax.training import train
from tests import tiny
from tests.commands import command

IDEA = """
import dataclasses
import flax.linen as nn
import jax.numpy as jnp
from co_jax.attacks import SignStep
from co_jax.methods import Adversarial

@dataclasses.dataclass(frozen=True)
class Step(SignStep):
    def heading(self, key, gradient):
        return {attack} * jnp.sign(gradient)

class Net(nn.Module):
    num_classes: int = 3

    @nn.compact
    def __call__(self, images, train):
        return {model} * nn.Dense(self.num_classes)(images.reshape(len(images), -1))

method = Adversarial(Step())
"""
SMALL = ["--epochs=2", "--set=batch_size=12", "--set=measure=false", "--recipe=demo"]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # edits come within a second here


def write(file="v1/idea.py", attack=1, model=1):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(IDEA.format(attack=attack, model=model))
    user_code.forget_edited_files()  # as in a new process
    return file


def trains(capsys, data, file, *flags, **options):
    own = [f"--method={file}:method", f"--model={file}:Net", f"--data={data}"]
    return command(capsys, "train", *SMALL, *own, *flags, **options)


def runs(folder="runs"):
    return [Run.open(path) for path in sorted(Path(folder).iterdir())]


def test_two_files_of_one_name_are_two_runs_and_a_moved_one_is_the_same(capsys, tiny_npz):
    trains(capsys, tiny_npz, write())
    trains(capsys, tiny_npz, write("v2/idea.py", attack=-1))
    first, second = runs()
    assert first.settings["method_name"] == "v1/idea.py:method"
    assert first.summary()["weights_sha256"] != second.summary()["weights_sha256"]
    shutil.move("v2", "moved")
    out, err = trains(capsys, tiny_npz, "moved/idea.py")
    assert "trained already" in err and str(second.path) in out and len(runs()) == 2


def test_edited_code_is_refused_until_it_is_accepted(capsys, tiny_npz):
    trains(capsys, tiny_npz, write())
    (run,) = runs()
    _, err = trains(capsys, tiny_npz, write(attack=-1), status=1)
    assert "Your method's code is not what" in err and "--edited_code=accept" in err
    assert runs() == [run]
    _, err = trains(capsys, tiny_npz, "v1/idea.py", "--edited_code=accept")
    assert "took up edited code of yours after epoch 2" in err
    trains(capsys, tiny_npz, "v1/idea.py")


def test_an_accepted_edit_that_cannot_load_the_checkpoint_changes_nothing(capsys, tiny_npz):
    trains(capsys, tiny_npz, write())
    before = runs()
    write(model="nn.Dense(3)(images.mean((1, 2)))")
    trains(capsys, tiny_npz, "v1/idea.py", "--edited_code=accept", status=1)
    assert runs() == before


def test_an_edited_model_never_gets_the_saved_result(capsys, tiny_npz):
    trains(capsys, tiny_npz, write(), "--workdir=run", "--epochs=30")
    flags = ["--workdir=run", "--model=v1/idea.py:Net", "--attacks=fgsm", "--checkpoint=final"]

    def evaluated(*more):
        return json.loads(command(capsys, "evaluate", *flags, "--json", *more)[0])

    before = evaluated()
    write(attack=-1)  # the method has no part in an evaluation
    assert evaluated() == before
    write(model=-1)
    assert "Your model's code" in command(capsys, "evaluate", *flags, status=1)[1]
    after = evaluated("--edited_code=accept")
    assert after["accuracy"]["clean"] < 0.2 and before["accuracy"]["clean"] > 0.8
    assert "other code than the model" in " ".join(after["notes"])
    assert [each.result.accuracy for each in load_evaluations("run")] == [before["accuracy"]]


@pytest.mark.long
def test_a_sweep_notices_an_edit_and_retrains_only_its_rows(capsys, tiny_npz):
    def sweep(file, *flags, **options):
        grid = [f"--methods=fgsm,{file}:method", "--model=tests.tiny:Tiny", "--attacks=fgsm"]
        flags = [*SMALL, *grid, f"--data={tiny_npz}", "--workdir=grid", "--examples=3", *flags]
        return command(capsys, "sweep", *flags, **options)

    def codes():
        return [row["code"] for row in csv.DictReader(Path("grid/results.csv").open())]

    assert "2 to do" in sweep(write())[1]
    before = codes()
    assert "0 to do" in sweep(write("elsewhere/renamed.py"))[1]
    assert "--edited_code=retrain" in sweep(write(attack=-1), status=1)[1]
    assert "1 to do" in sweep("v1/idea.py", "--edited_code=retrain")[1]
    assert len(runs("grid/runs")) == 3
    assert [old == new for old, new in zip(before, codes(), strict=True)] == [1, 1, 0, 0]
    out, _ = sweep(write(attack=2), "--edited_code=accept")
    assert "took up edited code" in " ".join(out.split()) and len(runs("grid/runs")) == 3
    assert "0 to do" in sweep("v1/idea.py")[1]
    for file in Path("grid/runs").glob("*/config.json"):  # as format 1 left them
        file.write_text(json.dumps(json.loads(file.read_text()) | {"code": None, "edits": []}))
    assert "did not record your code" in sweep("v1/idea.py")[1]


def test_a_run_that_did_not_record_its_code_takes_only_the_same_name_on_trust(capsys, tiny_npz):
    trains(capsys, tiny_npz, write(), "--workdir=run")
    saved = json.loads(Path("run/config.json").read_text())
    del saved["code"]
    Path("run/config.json").write_text(json.dumps(saved | {"format_version": 1}))
    trains(capsys, tiny_npz, write("v2/idea.py", attack=-1), "--workdir=run", status=1)
    assert "did not record your code" in trains(capsys, tiny_npz, "v1/idea.py", "--workdir=run")[1]
    assert Run.open("run").code.keys() == {"method", "model"}


class Mine(nn.Module):
    hidden: int
    num_classes: int = 3

    @nn.compact
    def __call__(self, images, train):
        return nn.Dense(self.num_classes)(nn.Dense(self.hidden)(images.reshape(len(images), -1)))


@dataclasses.dataclass(frozen=True)
class Halved(SignStep):
    def heading(self, key, gradient):
        return super().heading(key, gradient) / 2


def test_parts_swapped_in_from_python_are_recorded_and_reopen():
    config = make_config("fgsm", "demo", epochs=1, batch_size=12, measure=False)
    config = dataclasses.replace(config, model=Mine(5), method=Adversarial(Halved()))
    train(config, "run", dataset=tiny.dataset())
    names = [Run.open("run").settings[f"{kind}_name"] for kind in ("method", "model")]
    assert names == [f"{__name__}:Halved", f"{__name__}:Mine"]
    by_name, by_object = Run.open("run", *names), Run.open("run", config.method, config.model)
    for run in (by_name, by_object):
        assert (run.config().method, run.config().model) == (config.method, config.model)
        assert np.shape(run.classifier()(tiny.batch().images)) == (12, 3)
    with pytest.raises(ValueError, match="never loads code"):
        Run.open("run").classifier()


@pytest.mark.parametrize(
    ("changes", "names"),
    [
        ({}, ("fgsm", "mnist_cnn")),
        ({"method": METHODS["pgd"]}, ("pgd", "mnist_cnn")),
        ({"method": Adversarial(N_FGSM, GradAlign())}, ("custom", "mnist_cnn")),
        ({"model": MODELS["resnet18"].clone(width=8)}, ("fgsm", "resnet18")),
    ],
)
def test_built_in_parts_swapped_in_are_named_for_what_they_are(changes, names):
    config = make_config("fgsm", "demo", overrides=["method.attack.step=0.5"])
    named = truly_named(dataclasses.replace(config, **changes))
    assert (named.method_name, named.model_name) == names


class PreActResNet18(Mine):
    """Named as a built-in is, and with other fields."""


def test_a_users_class_may_share_a_built_ins_name():
    config = make_config("fgsm", "demo", epochs=1, batch_size=12, measure=False)
    config = dataclasses.replace(config, model=PreActResNet18(5))
    for _ in range(2):
        train(config, "run", dataset=tiny.dataset())
    assert Run.open("run", model=PreActResNet18).config().model == config.model
