"""The sweep command, on a tiny model."""

import csv
import json
import os
import random
import shutil
import signal
import statistics
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import co_jax
from co_jax.attacks import FGSM
from co_jax.runs.run import Run
from co_jax.studies import console as sweep_console
from co_jax.studies import running
from co_jax.studies.folder import Folder
from co_jax.studies.results import read_results
from experiments import cli, report, sweep, train
from tests import tiny

MODEL = "tests.tiny:Tiny"


@dataclass(frozen=True)
class Broken:
    attack: object = FGSM

    def init(self, task):
        return None

    def step(self, *arguments):
        raise RuntimeError("<b>my bug</b>")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "tiny.npz"
    np.savez(path, **tiny.arrays())
    return path


@pytest.fixture(autouse=True)
def no_figures(request, monkeypatch):
    """Drawing takes longer than these runs do."""
    if "page" not in request.node.name:
        monkeypatch.setattr("co_jax.studies.report.folder_files.study_charts", lambda *_: [])


def flags(data, workdir, *more):
    given = {"methods": "rs_fgsm", "epsilons": tiny.EPSILON, "model": MODEL, "data": data}
    given |= {"epochs": 4, "seeds": 2, "attacks": "pgd_50_10", "workdir": workdir}
    settings = [f"--set={each}" for each in (*tiny.SETTINGS, "validation=8")]
    return [f"--{name}={value}" for name, value in given.items()] + settings + list(more)


def command(module, arguments):
    return cli.run(module.main, module.FLAGS, None, arguments)


def rows(workdir):
    with (workdir / "results.csv").open() as file:
        return list(csv.DictReader(file))


def weights(workdir):
    runs = [Run.open(path) for path in workdir.glob("runs/*")]
    return {run.settings["seed"]: run.summary()["weights_sha256"] for run in runs}


def forbid_work(monkeypatch, *names):
    for name in names:
        monkeypatch.setattr(running, name, lambda *_, name=name, **__: pytest.fail(f"{name} ran"))


@pytest.fixture(scope="module")
def original(data, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("sweep")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("co_jax.studies.report.folder_files.study_charts", lambda *_: [])
        assert command(sweep, flags(data, workdir)) == 0
    return workdir


@pytest.fixture
def finished(original, tmp_path):
    return shutil.copytree(original, tmp_path / "moved")


def test_the_csv_holds_what_the_library_measures(original):
    found, dataset = rows(original), tiny.dataset()
    assert [(row["seed"], row["checkpoint"]) for row in found] == [
        (seed, checkpoint) for seed in "01" for checkpoint in ("best", "final")
    ]
    for row in found:
        classifier = Run.open(original / row["run"], model=MODEL).classifier(row["checkpoint"])
        subject = (dataset.test_images / 255, dataset.test_labels, tiny.EPSILON)
        expected = co_jax.evaluate(classifier, *subject, attacks=["pgd_50_10"]).accuracy
        assert (row["method"], float(row["epsilon"])) == ("rs_fgsm", tiny.EPSILON)
        assert [float(row[name]) for name in ("clean", "pgd_50_10")] == [
            expected["clean"],
            expected["pgd_50_10"],
        ]
    final = [100 * float(row["pgd_50_10"]) for row in found[1::2]]
    spread = f"{statistics.mean(final):.2f} ± {statistics.stdev(final):.2f}"
    assert spread in (original / "results.md").read_text()


def test_finished_runs_serve_again_and_serve_other_studies(data, finished, monkeypatch):
    before = rows(finished)
    forbid_work(monkeypatch, "train", "evaluate_checkpoint")
    assert command(sweep, flags(data, finished)) == 0
    assert rows(finished) == before
    moved = shutil.copy(data, finished / "same.npz")
    again = flags(moved, finished, "--name=other", "--vary=method.attack.step=1")
    assert command(sweep, again) == 0
    assert [row["run"] for row in rows(finished)] == 2 * [row["run"] for row in before]


def test_a_run_trained_by_hand_is_picked_up(data, original, tmp_path, monkeypatch):
    assert command(train, tiny.flags(data, tmp_path / "runs" / "mine")) == 0
    forbid_work(monkeypatch, "train")
    assert command(sweep, flags(data, tmp_path, "--seeds=1")) == 0
    assert {row["run"] for row in rows(tmp_path)} == {"runs/mine"}
    assert weights(tmp_path)[0] == weights(original)[0]


def test_an_evaluation_on_other_images_is_not_taken_for_the_studys(data, finished):
    assert command(sweep, flags(data, finished, "--examples=5")) == 0
    assert all((5 * float(row["clean"])).is_integer() for row in rows(finished))
    (plan,) = Folder(finished).plans()
    outcomes = read_results(Folder(finished), plan).outcomes
    assert {result.examples for each in outcomes for result in each.evaluations.values()} == {5}


def test_changed_data_is_refused(tmp_path, capsys):
    path = tmp_path / "data.npz"
    np.savez(path, **tiny.arrays())
    assert command(sweep, flags(path, tmp_path / "w", "--seeds=1")) == 0
    np.savez(path, **tiny.arrays(train=51))
    assert command(sweep, flags(path, tmp_path / "w", "--seeds=1")) == 1
    assert "is not what" in capsys.readouterr().err


def test_a_failure_stops_nothing_and_is_on_the_page(data, tmp_path, capsys):
    methods = "--methods=tests.test_sweep:Broken,rs_fgsm"
    assert command(sweep, flags(data, tmp_path, methods, "--seeds=1")) == 1
    out, err = capsys.readouterr()
    assert "0 of 1, seed 0 FAILED" in out
    assert [(row["status"], bool(row["clean"])) for row in rows(tmp_path)[::2]] == [
        ("failed", False),
        ("done", True),
    ]
    page = (tmp_path / "report.html").read_text()
    assert "RuntimeError: &lt;b&gt;my bug" in page
    assert page.count("<img ") == 2
    (file,) = tmp_path.glob("jobs/*.failure.txt")
    assert "Traceback" in file.read_text() and all(f"jobs/{file.name}" in it for it in (out, err))


def test_a_failed_seed_is_named_beside_the_mean_and_tried_again(data, tmp_path, monkeypatch):
    def fail_once(config, *arguments, real=running.train, **options):
        if config.seed == 0:
            raise MemoryError("full")
        return real(config, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(running, "train", fail_once)
        assert command(sweep, flags(data, tmp_path)) == 1
    assert "1 of 2, seed 0 FAILED" in (tmp_path / "results.md").read_text()
    assert command(sweep, flags(data, tmp_path)) == 0
    assert "FAILED" not in (tmp_path / "results.md").read_text()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("moment", ["mid-run", "last epoch", "evaluation"])
def test_a_signal_stops_the_whole_sweep(data, original, tmp_path, monkeypatch, number, moment):
    def measured(self, history):
        if len(history) == {"mid-run": 2, "last epoch": 4}.get(moment):
            signal.raise_signal(number)

    with monkeypatch.context() as patch:
        patch.setattr(sweep_console.SweepConsole, "measured", measured)
        patch.setattr(
            sweep_console.SweepConsole, "evaluating", lambda _: signal.raise_signal(number)
        )
        assert command(sweep, flags(data, tmp_path)) == cli.INTERRUPTED
    assert len(weights(tmp_path)) == 1
    assert command(report, [f"--workdir={tmp_path}"]) == 0
    assert [row["status"] for row in rows(tmp_path)[::2]] == ["unfinished", "waiting"]
    assert command(sweep, flags(data, tmp_path)) == 0
    assert weights(tmp_path) == weights(original)


def test_the_time_left_allows_for_a_long_evaluation(original, monkeypatch):
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr(sweep_console, "time", SimpleNamespace(monotonic=lambda: clock.now))
    folder = Folder(original)
    outcome = read_results(folder, folder.plans()[0]).outcomes[0]
    console = sweep_console.SweepConsole(3)
    console.began(outcome.task)
    console.started(0, 60)
    for step in (10, 20):  # a second a batch
        clock.now += 10
        console.advanced(step)
    assert console.time_left() == ", about 02:40 left"
    clock.now += 160
    assert console.time_left() == ", about 06:00 left"
    clock.now += 60
    console.ended(outcome)
    assert console.time_left() == ", about 08:00 left"


def test_a_run_that_another_process_holds_is_left_until_last(data, finished, monkeypatch):
    folder = Folder(finished)
    first, second = folder.plans()[0].unique_tasks
    shutil.rmtree(folder.runs)
    held, order, began = threading.Event(), [], sweep_console.SweepConsole.began
    notes = []
    monkeypatch.setattr(sweep_console.SweepConsole, "note", lambda _, text: notes.append(text))

    def hold():
        with folder.lock(first):
            held.set()
            tiny.wait_for(lambda: any(f"Waiting for {first.run}" in note for note in notes))

    holder = threading.Thread(target=hold)
    holder.start()
    held.wait()
    monkeypatch.setattr(
        sweep_console.SweepConsole, "began", lambda *given: order.append(given[1]) or began(*given)
    )
    assert command(sweep, flags(data, finished)) == 0
    holder.join()
    assert [task.run for task in order] == [second.run, first.run]
    assert sum("Waiting for" in note for note in notes) == 1


def test_a_dry_run_lists_the_runs_and_needs_no_data(tmp_path, capsys, monkeypatch):
    forbid_work(monkeypatch, "read_dataset")
    assert command(sweep, ["--study=table4", f"--workdir={tmp_path / 'w'}", "--dry_run"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 60
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "seeds"), [("3", [0, 1, 2]), ("0", [0]), ("3,", [3]), ("4,2,4", [4, 2])]
)
def test_seeds_are_a_count_or_a_list(text, seeds):
    assert sweep.read_seeds(text) == seeds


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (["--study=table9"], "table4"),
        (["--study=table3"], "--epsilon_scale"),
        (["--study=table3", "--epsilons=0.3", "--set=method.attack.step=2"], "themselves"),
        (["--study=table3", "--vary=epochs=1,2"], "--methods"),
        (["--methods=rs_fgsm,fsgm"], "'fsgm'"),
        (["--methods=rs_fgsm,standard", "--set=method.attack.step=2"], "With standard"),
        (["--methods="], "Give --methods"),
        (["--epsilons=0.1,8"], "8/255"),
        (["--epsilon_scale=30"], "below 1"),
        (["--seeds=-1"], "--seeds"),
        (["--set=seed=3"], "--seeds"),
        (["--vary=batch_size=12,999"], "themselves"),
        (["--vary=label_smoothing=0,2"], "from 0 to 1"),
        (["--vary=epochs"], "lacks a value"),
        (["--set=batch_size=999"], "training images"),
        (["--data=/no/such.npz"], "such.npz"),
        (["--attacks=cw"], "'cw'"),
        (["--name=../x"], "--name"),
        (["--partition=gpu"], "--executor=slurm"),
        (["--executor=pbs"], "slurm, local"),
        (["--executor=slurm", "--dry_run", "--sbatch=account="], "account=lab"),
    ],
)
def test_bad_input_gets_one_line_and_no_folder(data, tmp_path, capsys, more, words):
    assert command(sweep, flags(data, tmp_path / "w", *more)) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
    assert not list(tmp_path.iterdir())


def test_someone_elses_results_are_not_overwritten(data, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    assert command(sweep, flags(data, tmp_path)) == 1
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_slurm_gets_each_run_once(data, tmp_path, monkeypatch, capsys):
    """With stand-ins for Slurm's commands; docs/clusters.md tells of the real ones."""
    tools, workdir = tmp_path / "bin", tmp_path / "w"
    tools.mkdir()
    scripts = {
        "sbatch": f'cat "$1" >> {tools}/submitted; cat {tools}/answer',
        "squeue": f"cat {tools}/queue",
        "srun": "exit 1",
    }
    for name, script in scripts.items():
        (tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (tools / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tools), prepend=":")
    slurm = ["--executor=slurm", "--partition=gpu", "--minutes=30", "--sbatch=account=lab"]

    def submit(job, queue):
        (tools / "answer").write_text(f"Submitted batch job {job}\n")
        (tools / "queue").write_text(queue)
        assert command(sweep, flags(data, workdir, *slurm)) == 0
        return sorted(json.loads((workdir / "jobs" / "slurm.json").read_text()).values())

    assert submit(7, "") == ["7_0", "7_1"]
    script = (tools / "submitted").read_text()
    for option in ("partition=gpu", "time=30", "gpus-per-node=1", "account=lab", "requeue"):
        assert f"#SBATCH --{option}\n" in script
    assert submit(8, "7_0\n7_1\n") == ["7_0", "7_1"]
    assert submit(9, "7_1\n") == ["7_1", "9"]
    assert "Incomplete: 0 of 2 runs" in capsys.readouterr().out


def logged_epochs(workdir):
    return sum(file.read_text().count("\n") for file in workdir.glob("runs/*/metrics.jsonl"))


LONGER = "--epochs=100"


@pytest.fixture(scope="module")
def longer(data, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("longer")
    assert command(sweep, flags(data, workdir, LONGER)) == 0
    return weights(workdir)


@pytest.mark.long
def test_after_20_kills_two_processes_finish_the_sweep(data, longer, tmp_path):
    arguments = ["-m", "experiments.sweep", *flags(data, tmp_path, LONGER)]
    chance = random.Random(0)
    for _ in range(20):
        before, killed = logged_epochs(tmp_path), tiny.start(*arguments)
        tiny.wait_for(lambda before=before: logged_epochs(tmp_path) > before)
        time.sleep(chance.uniform(0, 0.05))
        killed.kill()
        tiny.finish(killed, -signal.SIGKILL)
    assert logged_epochs(tmp_path) < 100  # so that both runs are left to share out
    logs = [tiny.finish(each)[1] for each in [tiny.start(*arguments) for _ in range(2)]]
    assert sum(line.startswith("Run ") for log in logs for line in log.splitlines()) == 2
    assert weights(tmp_path) == longer
    assert logged_epochs(tmp_path) == 200


@pytest.mark.long
def test_a_local_job_that_is_warned_saves_and_is_requeued(data, longer, tmp_path):
    local = flags(data, tmp_path, LONGER, "--seeds=1", "--executor=local", "--gpus=0")
    process = tiny.start("-m", "experiments.sweep", *local)
    tiny.wait_for(lambda: logged_epochs(tmp_path))
    (log,) = tmp_path.glob("jobs/logs/*_log.out")
    controller = log.name.partition("_")[0]
    (job,) = Path(f"/proc/{controller}/task/{controller}/children").read_text().split()
    os.kill(int(job), signal.SIGUSR2)
    tiny.finish(process)
    assert "Requeued job" in log.read_text()
    assert "Resuming at batch" in log.read_text()
    assert weights(tmp_path) == {0: longer[0]}
