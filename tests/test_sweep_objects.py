"""`co_jax.sweep` does what its command does, and the user's objects reach every run as they are."""

import dataclasses
import json
import threading

import pytest

import co_jax
from co_jax import settings
from co_jax.attacks import SignStep, Start
from co_jax.errors import UserError
from co_jax.methods import Adversarial
from co_jax.options.presets import METHODS
from co_jax.runs.run import Run
from co_jax.studies.plan import Plan, make_plan
from tests import tiny
from tests.commands import command
from tests.test_data_checks import hub_like  # noqa: F401
from tests.test_sweep import no_figures  # noqa: F401

QUICK = {"epochs": 1, "attacks": ["fgsm"], "epsilons": [tiny.EPSILON], "progress": False}
QUICK |= {"overrides": [*tiny.SETTINGS, "validation=8"]}


def test_the_call_and_the_command_list_the_same_runs(capsys, tmp_path):
    given = {"search_precision": "float32", "image_size": 16, "epochs": 3, "workdir": tmp_path}
    flags = [f"--{name}={value}" for name, value in given.items()]
    flags += ["--methods=A=fgsm,pgd", "--guard", "--set=image_size=8", "--dry_run"]
    given |= {"methods": ["A=fgsm", "pgd"], "guard": True, "overrides": ["image_size=8"]}
    listed = co_jax.sweep(dry_run=True, **given)
    assert command(capsys, "sweep", *flags)[0] == f"{listed}\n"
    configs = [task.config for task in listed.results.plan.unique_tasks]
    assert [(c.method_name, c.image_size) for c in configs] == [("fgsm", 16), ("pgd", 16)]
    assert not list(tmp_path.iterdir())


def test_objects_keep_their_names_and_a_saved_plan_holds_no_code():
    low, high = (Adversarial(SignStep(step=step)) for step in (0.3, 0.7))
    plan = make_plan(methods=[low, high], model=tiny.Tiny())
    make_plan(methods=[high, low])  # another study takes the same names
    configs = [task.config for task in plan.unique_tasks]
    assert [(c.method_name, c.method, c.model_name) for c in configs] == [
        ("python:custom", low, "python:Tiny"),
        ("python:custom-2", high, "python:Tiny"),
    ]
    saved = Plan.from_json(json.loads(json.dumps(plan.to_json()))).unique_tasks
    assert [task.key for task in saved] == [task.key for task in plan.unique_tasks]
    assert [task.settings["method"]["attack"]["step"] for task in saved] == [0.3, 0.7]


def test_an_object_that_resembles_a_preset_is_not_adjusted_like_it():
    mine = settings.replace_everywhere(METHODS["grad_align"], Start, clip=False)
    preset, given = make_plan(methods=["grad_align", mine], recipe="demo").unique_tasks
    assert given.config.method == mine and preset.config.method.penalty != mine.penalty


STUDY = """
import dataclasses
from flax import nnx
from co_jax.attacks import SignStep
from co_jax.methods import Adversarial
from co_jax.studies import Case, Study

@dataclasses.dataclass(frozen=True)
class Mine(Adversarial):
    spares: tuple = ()
    weigh: object = None

class Net(nnx.Module):
    def __init__(self):
        self.layer, self.activation = nnx.Linear(32, 3, rngs=nnx.Rngs(0)), nnx.relu
    def __call__(self, images):
        return self.layer(self.activation(images.reshape(len(images), -1)))

mine = Mine(SignStep(), spares=(SignStep(),), weigh=lambda x: 2 * x)
study = Study(cases=[Case(mine, label="Ours")], model=Net(), checkpoints="final")
"""


@pytest.mark.long
def test_a_job_trains_a_studys_objects_as_this_process_would(tiny_npz, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tiny.ROOT))
    (tmp_path / "mine.py").write_text(STUDY)
    given = QUICK | {"study": f"{tmp_path}/mine.py:study", "data": tiny_npz}
    given["attacks"] = [f"{tiny.ROOT}/examples/my_search.py:search"]
    sent = co_jax.sweep(workdir=tmp_path / "sent", executor="local", gpus=0, **given)
    here = co_jax.sweep(workdir=tmp_path / "here", **given)
    assert not sent.failures and not here.failures
    runs = [Run.open(each.report.parent / each.rows()[0]["run"]) for each in (sent, here)]
    ours, theirs = ((run.path.name, run.code, run.summary()["weights_sha256"]) for run in runs)
    assert ours == theirs


@dataclasses.dataclass(frozen=True)
class Locked(Adversarial):
    lock: object = None


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"executor": "local", "methods": [Locked(None, lock=threading.Lock())]}, "be sent"),
        ({"executor": "local", "methods": [Locked(None, lock=(SignStep(),))]}, "as it is here"),
        ({"executor": "local", "data": tiny.dataset()}, "given arrays"),
        ({"executor": "local", "minutes": 0}, "at least 1"),
        ({"executor": "local", "cpus": 2}, "executor=slurm"),
        ({"executor": "slurm", "workdir": None}, "`workdir`"),
    ],
)
def test_what_no_job_could_do_is_refused_first(more, cause, tiny_npz, tmp_path):
    given = QUICK | {"methods": ["fgsm"], "model": tiny.Tiny(), "data": tiny_npz}
    with pytest.raises(UserError, match=cause):
        co_jax.sweep(**given | {"workdir": tmp_path} | more)
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_a_new_seed_keeps_the_resizing_of_its_row(hub_like, tmp_path):  # noqa: F811
    model, data, _ = hub_like
    description = (model / "config.json").read_text()
    given = QUICK | {"model": "vit", "weights": model, "data": data, "image_size": 8}
    given |= {"methods": ["fgsm"], "overrides": tiny.SETTINGS}

    def resizings(name, seeds):
        rows = co_jax.sweep(workdir=tmp_path / name, seeds=seeds, **given).rows()
        return {Run.open(tmp_path / name / row["run"]).data.resizing for row in rows}

    (model / "config.json").write_text("{}")
    assert resizings("old", 1) == {None}
    (model / "config.json").write_text(description)
    assert resizings("old", 2) == {None} != resizings("new", 1)
