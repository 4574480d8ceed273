import json
import subprocess
import sys

import pytest

from experiments import cli
from experiments.accelerator_check import __main__ as accelerator_check
from experiments.accelerator_check import checks, runner
from tests.tiny import ROOT


def check(*arguments):
    return cli.run(accelerator_check.main, accelerator_check.FLAGS, None, list(arguments))


def test_a_check_that_fails_or_runs_out_of_time_does_not_stop_the_next(tmp_path, monkeypatch):
    # There is no unbroken run for the last to compare with.
    monkeypatch.setattr(runner, "CHECKS", {"step_time": 0, "kill_and_resume": 1})
    output = tmp_path / "new" / "check.json"
    assert check(f"--output={output}", "--train_examples=400") == 1
    report = json.loads(output.read_text())
    assert report["finished"] and "accelerator's code path" in report["machine"]["devices"]
    assert "out of time" in report["step_time"]["error"]
    assert "did not finish" in report["kill_and_resume"]["error"]


def test_an_earlier_result_is_not_replaced(tmp_path, capsys):
    (tmp_path / "check.json").write_text("mine")
    assert check(f"--output={tmp_path / 'check.json'}") == 1
    assert "--output" in capsys.readouterr().err
    assert (tmp_path / "check.json").read_text() == "mine"


def test_the_user_is_told_what_deterministic_kernels_cost():
    assert "25% more time" in checks.determinism_advice(1.25)
    assert "10% less time" in checks.determinism_advice(0.9)


@pytest.mark.long
def test_every_check_passes_scaled_down(tmp_path):
    output = tmp_path / "check.json"
    flags = f"FLAGS=--output={output} --minutes=60"  # the limit is for an accelerator
    make = ["make", "accelerator-check", f"PYTHON={sys.executable}", flags]
    subprocess.run(make, cwd=ROOT, check=True)
    report = json.loads(output.read_text())
    statuses = sorted(report[name]["status"] for name in runner.CHECKS)
    assert statuses == ["measured"] * 3 + ["passed"] * 4
    assert "GPU" in report["step_time"]["advice"]
    assert 0 < report["fast_against_exact_search"]["exact"]["accuracy"]["worst_case"] < 1
