"""Runs and studies at addresses, on fsspec's local and memory file systems."""

import csv
import io
import json
import random
import shutil
import socket
import threading
import time
import uuid

import fsspec
import pytest

from co_jax.errors import UserError
from co_jax.progress import Progress
from co_jax.runs.run import Run
from co_jax.storage import buckets, leases
from co_jax.storage.files import local_path
from co_jax.training import train
from tests import flaky, test_sweep, tiny
from tests.commands import command
from tests.runs import MODEL, Watcher, contents, results, trained
from tests.test_sweep import no_figures  # noqa: F401


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    flaky.register()
    for (module, name), value in flaky.QUICK.items():
        monkeypatch.setattr(module, name, value)
    yield
    wipe()


def wipe():
    """As on a new machine."""
    for mirror in buckets._mirrors.values():
        shutil.rmtree(mirror.remote.root, ignore_errors=True)
    buckets._mirrors.clear()


@pytest.fixture
def bucket():
    return f"memory://{uuid.uuid4().hex}/checkpoints"


def test_a_new_machine_resumes_from_the_address_alone(bucket, unbroken, either_path):
    whole = trained(local_path(f"{bucket}/whole"))
    expected = results(whole), whole.checkpoints.steps()
    for stop_at in (1, 6, 12, None):
        wipe()
        trained(f"{bucket}/1", progress=Watcher(stop_at))
    wipe()
    run = Run.open(f"{bucket}/1", model=MODEL)
    assert results(run) == expected[0] and run.address == f"{bucket}/1"
    assert {path.name for path in run.path.glob("checkpoints/*/*")} == {"SHA256SUMS"}
    run.classifier("final")
    assert {path.parent.name for path in run.path.glob("checkpoints/*/_METADATA")} == {"16"}


def test_the_bucket_holds_an_ordinary_run_folder_and_takes_one(tmp_path, unbroken):
    trained(f"flaky://{tmp_path}/sent")
    assert results(Run.open(tmp_path / "sent")) == results(unbroken)
    Run.open(tmp_path / "sent", model=MODEL).classifier("best")
    old = shutil.copytree(tiny.ROOT / "tests" / "format_1", tmp_path / "old")
    before = contents(old)
    Run.open(f"flaky://{old}", model=MODEL).classifier("final")
    assert contents(old) == before


def test_every_command_takes_an_address(bucket, tiny_npz, capsys, tmp_path, monkeypatch):
    def on_new_machine(*arguments):
        wipe()
        out, err = command(capsys, *arguments)
        assert "co_jax_bucket" not in out + err
        return out

    monkeypatch.chdir(tmp_path)
    run, own = f"{bucket}/run", [f"--workdir={bucket}/run", f"--model={MODEL}"]
    assert run in on_new_machine("train", *tiny.flags(tiny_npz, run))
    on_new_machine("train", f"--fork={run}:2", own[1], f"--workdir={bucket}/fork")
    asked = "--attacks=fgsm", "--checkpoint=final", f"--transfer_from={bucket}/fork:final"
    on_new_machine("evaluate", *own, *asked, f"--save_images={bucket}/broken.npz")
    on_new_machine("zoom", *own, "--start=3", "--every=4", "--frames=2", "--examples=4")
    on_new_machine("export", *own, f"--output={bucket}/exported")
    assert f"{run}/report.html" in on_new_machine("report", *own)
    wipe()
    names = fsspec.filesystem("memory").find(bucket)
    for wanted in ("report.html", "replay.json", "broken.npz", "model.py", "figures/accuracy.png"):
        assert sum(name.endswith(wanted) for name in names) == 1
    assert sum("/evaluations/" in name and name.endswith(".json") for name in names) == 1
    fork = Run.open(f"{bucket}/fork")
    assert fork.settings["fork"]["run"] == run and not [*tmp_path.iterdir()]
    assert fork.summary()["weights_sha256"] == Run.open(run).summary()["weights_sha256"]


def test_a_sweep_at_an_address_does_nothing_twice(bucket, tiny_npz, capsys, tmp_path):
    command(capsys, "sweep", *test_sweep.flags(tiny_npz, tmp_path))
    command(capsys, "sweep", *test_sweep.flags(tiny_npz, bucket, "--seeds=1"))
    wipe()
    assert "2 runs, 1 to do" in command(capsys, "sweep", *test_sweep.flags(tiny_npz, bucket))[1]
    wipe()
    assert "2 of 2" in command(capsys, "report", f"--workdir={bucket}")[0]
    text = fsspec.filesystem("memory").cat(f"{bucket}/results.csv").decode()
    there, here = (
        [row | {"training_seconds": None} for row in rows]
        for rows in (csv.DictReader(io.StringIO(text)), test_sweep.rows(tmp_path))
    )
    assert there == here and not fsspec.filesystem("memory").glob(f"{bucket}/**/*kept*")


class Slow(Progress):
    """Lets the writer keep up, so that it writes each epoch by itself."""

    def measured(self, rows):
        time.sleep(0.4)


def test_the_bucket_can_be_resumed_from_at_every_moment(tmp_path, unbroken, monkeypatch):
    """Uploads are slow here, so one holds several epochs."""
    moments = []

    def keep_moment(action, path):
        time.sleep(0.04)
        ignored = shutil.ignore_patterns(".lease")
        moments.append(
            shutil.copytree(tmp_path / "run", tmp_path / f"at{len(moments)}", ignore=ignored)
        )

    config = tiny.config("rs_fgsm", "checkpoint_seconds=0")
    with monkeypatch.context() as patch:
        patch.setattr(flaky.Flaky, "hook", keep_moment)
        trained(f"flaky://{tmp_path}/run", config, Slow())
    assert len(moments) > 20
    for moment in moments[:: 1 if len(moments) < 25 else len(moments) // 20]:
        watcher = Watcher()
        trained(f"flaky://{moment}", config, watcher)
        resumed = Run.open(moment, model=MODEL)
        assert results(resumed) == results(unbroken)
        assert not [note for note in watcher.notes if not note.startswith("Waiting")]
        resumed.classifier("best")
        assert len([*moment.glob("checkpoints/*")]) == len(resumed.checkpoints.steps())


@pytest.mark.parametrize("scheme", ["flaky://", "file://"])
def test_an_upload_that_was_cut_before_its_rows_is_trained_again(tmp_path, unbroken, scheme):
    run = Run.open(shutil.copytree(unbroken.path, tmp_path / "run"))
    (run.path / "metrics.jsonl").write_text("")
    (run.path / "summary.json").write_text('{"epoch": null}')
    (run.path / ".lease").mkdir()
    assert results(trained(f"{scheme}{run.path}")) == results(unbroken)


def test_half_written_checksums_are_cleared_away(tmp_path, unbroken):
    run = Run.open(shutil.copytree(unbroken.path, tmp_path / "run"))
    (run.checkpoints.folder / "3").mkdir()
    (run.checkpoints.folder / "3" / "..SHA256SUMS.unfinished.0a1b2c3d.partial").touch()
    trained(f"flaky://{run.path}")
    assert len([*run.checkpoints.folder.iterdir()]) == len(unbroken.checkpoints.steps())


def test_it_survives_uploads_that_fail_now_and_then(tmp_path, unbroken, monkeypatch):
    monkeypatch.setattr(flaky.Flaky, "failing", 0.25)
    random.seed(0)
    for stop_at in (6, None):
        wipe()
        trained(f"flaky://{tmp_path}", progress=Watcher(stop_at))
    run = Run.open(tmp_path, model=MODEL)
    assert results(run) == results(unbroken)
    for step in run.checkpoints.steps():
        run.checkpoints.load(step)


def test_training_never_waits_for_an_upload(tmp_path, unbroken, monkeypatch):
    is_trained, waits = threading.Event(), []

    class Finishing(Slow):
        def measured(self, rows):
            super().measured(rows)
            if len(rows) == 4:
                is_trained.set()

    monkeypatch.setattr(flaky.Flaky, "hook", lambda *_: waits.append(is_trained.wait(60)))
    trained(f"flaky://{tmp_path}", progress=Finishing())
    assert all(waits) and results(Run.open(tmp_path)) == results(unbroken)


def test_what_could_not_be_sent_is_kept(tmp_path, unbroken, monkeypatch):
    def down(action, path):
        raise ConnectionError("the network is down")

    monkeypatch.setattr(flaky.Flaky, "hook", down)
    watcher = Watcher()
    with pytest.raises(UserError, match="the network is down") as raised:
        trained(f"flaky://{tmp_path}", progress=watcher)
    kept = Run.open(str(raised.value).rpartition(" kept in ")[2].removesuffix("."))
    assert results(kept) == results(unbroken) and "tried again" in watcher.notes[0]
    shutil.rmtree(kept.path.parent)


def test_a_second_writer_is_refused(bucket):
    path, refusals = local_path(bucket), []

    def second():
        with pytest.raises(UserError, match="Another process is writing") as raised:
            trained(bucket)
        refusals.append(raised)

    with leases.leased(buckets.mirror_of(path), path):
        (thread := threading.Thread(target=second)).start()
        thread.join()
    assert refusals and buckets.names_in(path) == [".lease"]


def test_of_writers_that_start_together_one_wins(tmp_path):
    path, together, won = local_path(f"flaky://{tmp_path}"), threading.Barrier(8), []

    def race():
        together.wait()
        try:
            with leases.leased(buckets.mirror_of(path), path):
                won.append(True)
                together.wait(20)
        except leases.TakenError:
            together.wait(20)

    threads = [threading.Thread(target=race) for _ in range(8)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert won == [True]


def test_a_writer_that_was_taken_over_writes_nothing_more(tmp_path):
    class TakenOver(Slow):
        def measured(self, rows):
            while len(rows) == 2 and not (tmp_path / "summary.json").exists():
                time.sleep(0.05)
            if len(rows) == 2:
                (tmp_path / ".lease" / "2").write_text("another's")

    with pytest.raises(UserError, match=r"took .* over"):
        trained(f"flaky://{tmp_path}", progress=TakenOver())
    assert len(Run.open(tmp_path).metrics()) <= 2
    assert (tmp_path / ".lease" / "2").read_text() == "another's"


def test_a_retry_does_not_outlive_the_lease(tmp_path, monkeypatch):
    def outage(action, path):
        if "/checkpoints/" in path:
            (tmp_path / ".lease" / "2").write_text("another's")
            monkeypatch.setattr(flaky.Flaky, "hook", None)
            raise ConnectionError("the network broke")

    monkeypatch.setattr(flaky.Flaky, "hook", outage)
    with pytest.raises(UserError, match=r"took flaky:.* over"):
        trained(f"flaky://{tmp_path}")
    assert not contents(tmp_path / "checkpoints")


def test_a_start_that_was_interrupted_leaves_nothing_unsent(tmp_path, unbroken, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("co_jax.training.loop.Loop.start", interrupt)
        trained(f"flaky://{tmp_path}")
    trained(f"flaky://{tmp_path}")
    assert results(Run.open(tmp_path)) == results(unbroken)


def test_lost_rows_cost_no_checkpoint(tmp_path, unbroken):
    shutil.copytree(unbroken.path, tmp_path / "run")
    (tmp_path / "run" / "metrics.jsonl").unlink()
    with pytest.raises(UserError, match="Restore it"):
        trained(f"flaky://{tmp_path}/run")
    assert Run.open(tmp_path / "run").checkpoints.steps() == unbroken.checkpoints.steps()


def test_a_place_that_holds_other_things_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(UserError, match="holds other things"):
        train(tiny.config(), f"flaky://{tmp_path}", dataset=tiny.dataset())
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def started(folder, flags, processes):
    """Each on a disk of its own, which nothing later sees."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--processes=2"]
    (disk := folder / uuid.uuid4().hex).mkdir()
    env = {"TMPDIR": str(disk), "FLAKY_SHARE": "0.1", "FLAKY_DELAY": "0.003"}
    spans = [[*shared, f"--process_id={index}"] for index in (0, 1)] if processes == 2 else [[]]
    return [
        tiny.start("-m", "tests.flaky", "train", *flags, *span, env=env) for span in spans
    ], disk


@pytest.mark.long
@pytest.mark.parametrize("processes", [1, 2])
def test_ten_kills_and_wiped_disks_change_nothing(tmp_path, tiny_npz, processes):
    def flags(workdir):
        return [
            *tiny.flags(tiny_npz, workdir),
            "--epochs=600",
            "--set=checkpoint_every=50",
        ]

    def summary():
        file = tmp_path / "run" / "summary.json"
        return (
            json.loads(file.read_text()) if file.exists() else {"epoch": 0, "status": "unfinished"}
        )

    rng = random.Random(0)
    for _ in range(10):
        reached = summary()["epoch"]
        running, disk = started(tmp_path, flags(f"flaky://{tmp_path}/run"), processes)
        drains = [threading.Thread(target=each.communicate) for each in running]
        [drain.start() for drain in drains]
        while summary()["epoch"] == reached and running[0].poll() is None:
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.3))
        [each.kill() for each in running], [drain.join() for drain in drains]
        assert running[0].returncode == -9 and summary()["status"] == "unfinished"
        shutil.rmtree(disk)
    for workdir in (f"flaky://{tmp_path}/run", tmp_path / "whole"):
        list(map(tiny.finish, started(tmp_path, flags(workdir), processes)[0]))
    run, whole = (Run.open(tmp_path / name, model=MODEL) for name in ("run", "whole"))
    assert results(run) == results(whole) and not [*run.path.glob("**/*damaged*")]
    run.classifier("best"), run.classifier("final")
