"""Kills, signals and full disks, on the real command in real processes."""

import random
import resource
import signal
import time

import pytest

from co_jax.runs.run import Run
from tests import tiny
from tests.runs import Watcher, results, trained

EPOCHS = 60


def start(data, workdir, *flags, **options):
    return tiny.start("-m", "experiments.train", *tiny.flags(data, workdir), *flags, **options)


def start_training(data, workdir, epochs=EPOCHS):
    """Returns once the process has finished an epoch."""
    process = start(data, workdir, f"--epochs={epochs}", "--set=checkpoint_seconds=0")
    assert "epoch" in process.stdout.readline(), process.stderr.read()
    return process


@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.long)])
def test_kill_9_at_random_loses_nothing(tmp_path, tiny_npz, kills):
    """It saves nearly all the time here, so most kills land in a save."""
    chance, epochs = random.Random(0), 8 * kills
    for _ in range(kills):
        process = start_training(tiny_npz, tmp_path / "killed", epochs)
        time.sleep(chance.uniform(0, 0.2))
        process.kill()
        tiny.finish(process, -signal.SIGKILL)
    config = tiny.config(epochs=epochs)
    killed = trained(tmp_path / "killed", config)
    assert results(killed) == results(trained(tmp_path / "unbroken", config))
    assert (killed.path / "metrics.jsonl").read_text().count("\n") == epochs
    assert all(path.name.isdecimal() for path in killed.checkpoints.folder.iterdir())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_says_how_to_resume(tmp_path, tiny_npz, number):
    process = start_training(tiny_npz, tmp_path, epochs=10_000)
    with pytest.raises(ValueError, match="Another process is writing"):
        trained(tmp_path)
    process.send_signal(number)
    _, errors = tiny.finish(process, 130)
    assert "run the same command again" in errors
    assert len(errors.splitlines()) == 3  # the run, its progress and that: no library's noise
    run = Run.open(tmp_path)
    assert run.checkpoints.load(run.checkpoints.steps()[-1]).arrays["step"] >= 4


def test_a_failed_save_ends_the_run_and_leaves_earlier_checkpoints_whole(
    tmp_path, tiny_npz, unbroken
):
    """A limit on file size fails the write as a full disk does, and needs no mount."""
    run = trained(tmp_path, tiny.config(data=str(tiny_npz)), Watcher(stop_at=1))
    limited = (
        "import resource, runpy;"
        f"resource.setrlimit({resource.RLIMIT_FSIZE}, (1500, 1500));"
        "runpy.run_module('experiments.train', run_name='__main__')"
    )
    _, errors = tiny.finish(tiny.start("-c", limited, *tiny.flags(tiny_npz, tmp_path)), 1)
    assert "Could not save a checkpoint" in errors and "(File too large)" in errors
    assert "Traceback" not in errors
    assert run.checkpoints.steps() == [1] and run.metrics() == []
    assert results(trained(tmp_path)) == results(unbroken)


def test_a_folder_that_cannot_be_made_is_one_line(tmp_path, tiny_npz):
    (tmp_path / "file").touch()
    _, errors = tiny.finish(start(tiny_npz, tmp_path / "file" / "run"), 1)
    assert "Not a directory" in errors.splitlines()[-1] and "Traceback" not in errors
