"""Readers of a run that a writer is changing."""

import json
import re
import shutil

import pytest

from co_jax.interop import load_weights
from co_jax.runs import checkpoints
from co_jax.runs.run import Run
from tests import tiny
from tests.commands import command
from tests.runs import MODEL, Watcher, trained


@pytest.mark.parametrize("moment", ["before", "after the checksums"])
def test_a_checkpoint_that_goes_while_it_is_read_gives_the_later_state(
    tmp_path, monkeypatch, moment
):
    run = trained(tmp_path / "live", progress=Watcher(stop_at=5))
    later = trained(shutil.copytree(run.path, tmp_path / "later"))
    later.checkpoints.remove({4} & set(later.checkpoints.steps()))
    is_whole = checkpoints._is_whole

    def overtaken(path):
        monkeypatch.undo()
        verdict = moment != "before" and is_whole(path)
        shutil.rmtree(run.path)
        shutil.copytree(later.path, run.path)
        return verdict or is_whole(path)

    assert run.summary()["epoch"] == 1
    monkeypatch.setattr(checkpoints, "_is_whole", overtaken)
    still = run.snapshot("final")
    assert still.summary() == later.summary()


def test_a_snapshot_outlives_its_folder(tmp_path):
    run = trained(tmp_path / "run", progress=Watcher(stop_at=9))
    still, rows = run.snapshot("best", "final"), run.metrics()
    trained(run.path)
    shutil.rmtree(run.path)
    assert still.metrics() == rows and still.summary()["status"] == "unfinished"
    for name in ("best", "final"):
        logged = rows[still.epoch_of(name) - 1]["weights_sha256"]
        assert checkpoints.digest(still.classifier(name).variables) == logged


def test_a_checkpoint_from_another_run_is_refused(tmp_path, unbroken):
    other = trained(tmp_path / "other", tiny.config(seed=1))
    shutil.copy(unbroken.path / "metrics.jsonl", other.path)
    with pytest.raises(ValueError, match=r"not the one that metrics\.jsonl logged"):
        Run.open(other.path, model=MODEL).classifier("final")


@pytest.mark.long
def test_commands_against_a_live_run_never_mislabel(capsys, tmp_path, rounds=30):
    """An epoch takes under a second, and the writer keeps its default pace."""
    live = f"--workdir={tmp_path / 'run'}"
    flags = [live, "--recipe=demo", "--method=n_fgsm", "--epochs=100000", "--validation=16"]
    flags += ["--set=measure=false", "--set=checkpoint_every=100000"]
    with (tmp_path / "log").open("w") as log:
        process = tiny.start("-m", "experiments.train", *flags, stdout=log, stderr=log)
    try:
        while (
            not (tmp_path / "run/checkpoints").exists() or not Run.open(tmp_path / "run").metrics()
        ):
            assert process.poll() is None
        run, epochs = Run.open(tmp_path / "run"), set()
        for index in range(rounds):
            epochs |= {check_evaluate(capsys, run, live), check_export(capsys, run, live, index)}
            check_report(capsys, run, live)
        assert process.poll() is None and len(epochs) > rounds
    finally:
        process.kill()
        process.wait()


def check_evaluate(capsys, run, live):
    out, _ = command(capsys, "evaluate", live, "--attacks=fgsm", "--examples=16", "--json")
    shown = {line["checkpoint"]: line for line in map(json.loads, out.splitlines())}
    final = shown["final"]["epoch"]
    assert shown["best"]["epoch"] == run.history_of(run.metrics()[:final]).best[0]
    assert all(f"reached epoch {final} of" in line["notes"][0] for line in shown.values())
    for file in run.path.glob("evaluations/*.json"):
        saved = json.loads(file.read_text())
        assert saved["weights_sha256"] == saved["origin"]["epoch_sha256"]
    return final


def check_export(capsys, run, live, index):
    output = run.path.parent / f"exported{index}"
    _, err = command(capsys, "export", live, f"--output={output}", "--checkpoint=final")
    epoch = int(re.search(r"Exported epoch (\d+)", err)[1])
    assert f"unfinished: it has reached epoch {epoch} of" in err
    loaded = load_weights(output / "model.safetensors", run.network(), run.data.image_shape)
    assert checkpoints.digest(loaded.variables) == run.metrics()[epoch - 1]["weights_sha256"]
    return epoch


def check_report(capsys, run, live):
    out, _ = command(capsys, "report", live, "--resolution=8")
    page = (run.path / "report.html").read_text()
    drawn = (run.path / "figures/accuracy.csv").read_text().count("\n") - 1
    assert f"unfinished: it has reached epoch {drawn} of" in page
    assert run.history_of(run.metrics()[:drawn]).detector.verdict() in out
    assert "No cross-sections" not in page and f"Epoch {drawn}" in page
