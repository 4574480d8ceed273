"""A sweep of too many runs is refused before any is planned, however they multiply."""

import itertools

import numpy as np
import pytest

import co_jax
from co_jax.attacks import SignStep
from co_jax.errors import UserError
from co_jax.methods import Adversarial
from co_jax.studies import Case, Study, plan
from co_jax.studies.study import MOST_RUNS
from tests import tiny
from tests.commands import command

LIMIT = "at most 2,000 runs"
RADII = list(np.linspace(0.01, 0.2, 100))
HUNDRED = ",".join(f"{radius:.4f}" for radius in RADII)
VARIED = [f"{field}={HUNDRED}" for field in ("awp", "label_smoothing", "epsilon_warmup")]
LABELLED = {f"row {number}": "fgsm" for number in range(1000)}
FGSM = {"methods": ["fgsm"]}
TOO_MANY = {
    "a count of seeds": FGSM | {"seeds": 10**6},
    "a count past any length": FGSM | {"seeds": 10**30},
    "a count from NumPy": FGSM | {"seeds": np.int64(10**9)},
    "a range of seeds": FGSM | {"seeds": range(10**12)},
    "endless seeds": FGSM | {"seeds": itertools.count()},
    "one too many": {"methods": ["fgsm", "pgd", "free"], "seeds": 667},
    "radii by seeds": FGSM | {"epsilons": RADII, "seeds": 21},
    "methods by radii": {"methods": LABELLED, "epsilons": RADII},
    "objects": {"methods": [Adversarial(SignStep())] * 10**5},
    "varied fields": FGSM | {"vary": VARIED},
    "values by methods by seeds": {"methods": LABELLED, "vary": VARIED[:1], "seeds": 10},
    "a built-in study by seeds": {"study": "radius_sweep", "seeds": 26},
    "rows added to a study": {"study": "radius_sweep", "methods": LABELLED},
    "a study's own seeds": {"study": Study(cases=[Case("fgsm")], seeds=10**12)},
    "a study's radii by data": {
        "study": Study(cases=[Case("fgsm")], epsilons=RADII, data=[f"{n}" for n in range(10**4)])
    },
}


@pytest.fixture
def no_planning(monkeypatch):
    monkeypatch.setattr(plan, "_planned_runs", lambda *_: pytest.fail("a run was planned"))


@pytest.mark.parametrize("name", TOO_MANY)
def test_a_call_past_the_limit_is_refused(name, tmp_path, no_planning):
    with pytest.raises(UserError, match=LIMIT):
        co_jax.sweep(**TOO_MANY[name], workdir=tmp_path / "new")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "flags",
    [["--seeds=1000000"], ["--seeds=21", f"--epsilons={HUNDRED}"], [f"--vary={x}" for x in VARIED]],
    ids=["seeds", "radii by seeds", "varied fields"],
)
def test_a_command_past_the_limit_is_refused(flags, capsys, tmp_path, no_planning):
    flags = ["--methods=fgsm", f"--workdir={tmp_path / 'new'}", *flags]
    assert LIMIT in command(capsys, "sweep", *flags, status=1)[1]
    assert not list(tmp_path.iterdir())


def test_the_stated_limit_is_allowed():
    assert LIMIT in (tiny.ROOT / "docs" / "studies.md").read_text()
    study = Study(cases=[Case("fgsm"), Case("pgd")], seeds=range(MOST_RUNS // 2))
    assert len(plan.make_plan(study).unique_tasks) == 2000
