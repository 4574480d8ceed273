"""Held-out images, and choosing a setting on them."""

import dataclasses
import json

import numpy as np
import pytest

import co_jax
from co_jax.errors import UserError
from co_jax.runs.evaluations import load_evaluations
from co_jax.runs.run import Run
from co_jax.studies import cluster, running
from co_jax.studies.plan import make_plan
from co_jax.studies.results import RunResult, Tuning
from tests import tiny
from tests.commands import command
from tests.runs import MODEL
from tests.test_sweep import no_figures  # noqa: F401

# The first rate learns nothing, and the last diverges.
RATES = "optimizer.learning_rate=1e-9,0.1,1e38"


def arguments(data, workdir):
    return {
        **{"methods": ["fgsm"], "tune": RATES, "seeds": 2, "epochs": 2, "epsilons": [tiny.EPSILON]},
        **{"attacks": ["fgsm"], "model": MODEL, "data": data, "workdir": workdir},
        "overrides": [*tiny.SETTINGS, "validation=8", "augmentation.padding=0"],
        "progress": False,
    }


def test_only_the_winner_gets_all_seeds_and_is_tested(tiny_npz, tmp_path, monkeypatch, capsys):
    given = arguments(tiny_npz, tmp_path)
    sweep = co_jax.sweep(**given)
    runs = {
        (run.settings["optimizer"]["learning_rate"], run.settings["seed"]): run
        for run in (Run.open(path, model=MODEL) for path in (tmp_path / "runs").iterdir())
    }
    assert runs.keys() == {(1e-9, 0), (0.1, 0), (0.1, 1)}
    assert {key for key, run in runs.items() if load_evaluations(run.path)} == {(0.1, 0), (0.1, 1)}
    assert ["finite" in cause for cause in sweep.failures.values()] == [True]
    assert {(row["optimizer.learning_rate"], row["examples"]) for row in sweep.rows()} == {
        ("0.1", 12)
    }

    winner, data = runs[0.1, 0], tiny.arrays()
    images, labels = winner.held_out()
    held = np.random.RandomState(0).permutation(50)[:8]
    assert (np.rint(255 * images) == data["train_images"][held]).all()
    assert (labels == data["train_labels"][held]).all()
    direct = co_jax.evaluate(winner, images, labels, attacks=["fgsm"], progress=False)
    (loser,) = load_evaluations(runs[1e-9, 0].path, split="validation")
    assert direct.worst_case > loser.result.worst_case
    flags = [f"--workdir={winner.path}", f"--model={MODEL}", "--attacks=fgsm", "--checkpoint=best"]
    shown = json.loads(command(capsys, "evaluate", *flags, "--split=validation", "--json")[0])
    assert (shown["split"], shown["accuracy"]) == ("validation", direct.accuracy)

    said = "optimizer.learning_rate = 0.1 (of 1e-9, 0.1, 1e38)"
    assert said in (tmp_path / "tables/grid.tex").read_text().replace(r"\_", "_")
    candidates = co_jax.report(tmp_path).text.partition("Candidates")[2].splitlines()[3:6]
    assert [line.split()[-1] for line in candidates[1:]] == ["yes", "failed"]
    assert f"{100 * direct.worst_case:.2f}" in candidates[1]

    # On Slurm, a row waits for its candidates, and one that has failed holds up no winner.
    submitted = []
    monkeypatch.setattr(cluster, "check_slurm", lambda: None)
    monkeypatch.setattr(cluster, "check_jobs", lambda *_: None)
    monkeypatch.setattr(cluster, "submit", lambda _, tasks, *more: submitted.extend(tasks))
    monkeypatch.setattr(running, "check", lambda *_: None)
    co_jax.sweep(**given | {"seeds": 3}, executor="slurm")
    waiting = co_jax.sweep(**given | {"tune": "optimizer.learning_rate=0.1,0.2"}, executor="slurm")
    assert [
        (task.config.optimizer.learning_rate, task.config.seed, task.protocol.split)
        for task in submitted
    ] == [(1e38, 0, "validation"), (0.1, 2, "test"), (0.2, 0, "validation")]
    assert {(row["status"], row["clean"]) for row in waiting.rows()} == {("waiting", None)}


def test_each_row_tries_the_fields_that_it_has_at_each_radius(capsys):
    tune = ["method.penalty.weight=1,2", "Mine:method.attack.step=0.5,1,2"]
    methods = ["Mine=fgsm", "grad_align", "pgd"]
    plan = make_plan(methods=methods, epsilons=[0.1, 0.2], tune=tune, seeds=2)
    assert [len(grid) for grid in plan.grids] == [3, 3, 2, 2, 1, 1]
    flags = [f"--methods={','.join(methods)}", *(f"--tune={each}" for each in tune), "--seeds=2"]
    out, err = command(capsys, "sweep", *flags, "--dry_run")
    assert (
        "Pass --validation=1000" in command(capsys, "sweep", *flags, "--validation=0", status=1)[1]
    )
    assert out.count("(candidate)") == 5 and "5 candidates, and then 6 runs" in err


def test_of_equals_the_first_wins_and_none_while_one_is_unfinished():
    def winner(*scores):
        result = dataclasses.make_dataclass("Result", ["worst_case"])
        trials = [
            RunResult(None, score)
            if isinstance(score, str)
            else RunResult(None, "done", evaluations={"best": result(score)})
            for score in scores
        ]
        return Tuning([], trials).winner

    assert winner("failed", 0.2, 0.4, 0.4) == 2
    assert winner(0.4, "unfinished") is None and winner("failed", "failed") is None


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"overrides": ["validation=0"]}, "validation=0 leaves none"),
        ({"study": "table3", "methods": None}, "validation=0 leaves none"),
        ({"tune": ["evaluation_step=0.1,1"]}, "how the candidates are judged"),
        ({"tune": ["recipe=demo,mnist"]}, "more than one data"),
        ({"tune": ["recipe=demo,mnist"], "data": "digits"}, "more than one epsilon"),
        ({"tune": ["image_size=16,32"]}, "more than one image_size"),
        ({"tune": ["method.nothing=1,2"]}, "Unknown field"),
        ({"tune": ["epsilon=0.1,0.2"]}, "Set epsilon with"),
        ({"vary": ["awp=0,0.1"]}, "Do not `tune` it"),
    ],
)
def test_what_cannot_be_tuned_is_refused(given, message):
    with pytest.raises(UserError, match=message):
        make_plan(**{"methods": ["fgsm"], "tune": ["awp=0,0.01"]} | given)


def test_the_validation_split_needs_a_run_that_has_one():
    with pytest.raises(UserError, match="Give a run"):
        co_jax.evaluate(abs, *tiny.batch()[:2], 0.1, split="validation")
    run = Run.open(tiny.ROOT / "tests/format_5", data=tiny.dataset())
    with pytest.raises(UserError, match="Unknown split"):
        co_jax.evaluate(run, split="val")
    with pytest.raises(UserError, match="held no images out"):
        dataclasses.replace(run, settings=run.settings | {"validation": 0}).held_out()
