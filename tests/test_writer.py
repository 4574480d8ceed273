"""The writer behind a slow disk, and what a kill at each point of its work leaves."""

import json
import shutil
import signal
import threading
from pathlib import Path

import pytest

from co_jax import collapse
from co_jax.progress import Progress
from co_jax.runs import writer
from co_jax.runs.checkpoints import Checkpoints, digest
from co_jax.runs.run import Run
from tests import tiny
from tests.runs import MODEL, results, script_pgd, trained

# The best is epoch 4, the onset and last before the collapse is 6, and the collapse is 7.
PGD = [0.3, 0.35, 0.4, 0.5, 0.45, 0.45, 0.02, 0.01, 0.0, 0.0, 0.0, 0.0, 0.0]
CONFIG = tiny.config(epochs=len(PGD))


class SlowDisk(Progress):
    """The first save lasts until the last epoch is in. Later ones leave a copy of the folder."""

    def __init__(self, monkeypatch, copies):
        self.begun, self.trained = threading.Event(), threading.Event()
        self.saved, save = [], Checkpoints.save

        def slow_save(checkpoints, step, *rest):
            self.begun.set()
            assert self.trained.wait(60), "training waited for the disk"
            save(checkpoints, step, *rest)
            self.saved.append(step // 4)
            shutil.copytree(checkpoints.folder.parent, copies / str(step // 4))

        monkeypatch.setattr(Checkpoints, "save", slow_save)

    def measured(self, rows):
        assert self.begun.wait(60)
        if len(rows) == len(PGD):
            self.trained.set()


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slow")
    with pytest.MonkeyPatch.context() as patch:
        script_pgd(patch, PGD)
        disk = SlowDisk(patch, folder)
        return trained(folder / "run", CONFIG, disk), disk.saved


def test_a_slow_disk_gets_only_the_checkpoints_worth_keeping_and_every_row(slow):
    run, saved = slow
    assert saved == [1, 4, 6, 7, 10, 12, 13]
    assert run.kept_epochs() == saved[1:]
    assert [row["epoch"] for row in run.metrics()] == list(range(1, 14))
    assert len({row["weights_sha256"] for row in run.metrics()}) == 13
    assert digest(run.classifier("best").variables) == run.weights_sha256_at(4 * 4)
    assert json.loads((run.path / "summary.json").read_text()) == run.summary()


@pytest.mark.parametrize(("killed_after", "goes_on_from"), [(1, 1), (4, 1), (12, 1), (13, 13)])
def test_a_kill_between_checkpoints_and_rows_loses_nothing(
    slow, tmp_path, monkeypatch, killed_after, goes_on_from
):
    whole, begun = slow[0], []
    path = shutil.copytree(whole.path.with_name(str(killed_after)), tmp_path / "run")
    killed = Run.open(path, model=MODEL)
    if killed.metrics():
        assert {killed.epoch_of("best"), killed.epoch_of("final")} <= set(killed.kept_epochs())
    script_pgd(monkeypatch, PGD)
    watcher = Progress()
    watcher.started = lambda step, last_step: begun.append(step // 4)
    assert results(trained(path, CONFIG, watcher)) == results(whole)
    assert begun == [goes_on_from]
    assert set(killed.kept_epochs()) >= set(whole.kept_epochs())


def test_rows_that_a_power_cut_tore_are_restored(slow, tmp_path):
    path = shutil.copytree(slow[0].path, tmp_path / "run")
    text = (path / "metrics.jsonl").read_text()
    (path / "metrics.jsonl").write_text(text[: len(text) // 2])
    trained(path, CONFIG)
    assert (path / "metrics.jsonl").read_text() == text


def test_training_waits_once_too_much_is_unwritten(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "WAITING_BYTES", 0)
    monkeypatch.setattr(writer, "REST", 1e9)
    lags = []

    class Lag(Progress):
        def measured(self, rows):
            lags.append(len(rows) - len(Run.open(tmp_path).metrics()))

    run = trained(tmp_path, tiny.config(epochs=len(PGD), checkpoint_every=1), Lag())
    assert max(lags) <= 3 and len(run.kept_epochs()) == len(PGD)


def test_a_signal_during_the_last_write_does_not_cut_it_short(tmp_path, monkeypatch):
    close = writer.Writer.__exit__

    def signalled(*given):
        signal.raise_signal(signal.SIGINT)
        close(*given)

    monkeypatch.setattr(writer.Writer, "__exit__", signalled)
    assert trained(tmp_path).summary()["status"] == "finished"


def test_an_epoch_reads_its_own_row_and_lists_no_folder(tmp_path, monkeypatch):
    from co_jax.training.console import TrainingConsole

    judged, listings, point, glob = [], [], collapse._point, Path.glob

    def listing(folder, *given, **options):
        if not folder.is_relative_to(tmp_path / "checkpoints") or folder.name == "checkpoints":
            listings.append(folder)  # a checkpoint's own files are listed for their checksums
        return glob(folder, *given, **options)

    monkeypatch.setattr(collapse, "_point", lambda row: judged.append(row) or point(row))
    monkeypatch.setattr(Path, "glob", listing)
    script_pgd(monkeypatch, PGD)
    trained(tmp_path, tiny.config(epochs=len(PGD), checkpoint_seconds=0), TrainingConsole())
    assert len(judged) == 2 * len(PGD)  # by the writer, and by the console
    assert len(listings) < len(PGD)
