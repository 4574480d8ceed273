"""Nothing that should stay is deleted: not by a cleaner of the copy, nor for having a like name."""

import contextlib
import functools
import os
import random
import shutil
import signal
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import flax.linen as nn
import fsspec
import jax.numpy as jnp
import numpy as np
import pytest

import co_jax
from co_jax.errors import UserError
from co_jax.progress import Progress
from co_jax.runs import checkpoints
from co_jax.runs.checkpoints import Checkpoints
from co_jax.runs.run import Run
from co_jax.storage import buckets, remote
from co_jax.storage.files import local_path
from co_jax.storage.outputs import Outputs
from tests import flaky, test_sweep, tiny
from tests.commands import command
from tests.runs import MODEL, Watcher, contents, results, trained
from tests.test_buckets import quick, wipe  # noqa: F401
from tests.test_sweep import no_figures  # noqa: F401

CONFIG = tiny.config(epochs=12, checkpoint_every=2, checkpoint_seconds=0)
STRANGERS = (
    "thesis.zip.partial",
    ".thesis.zip.1.partial",
    "checkpoints/12/notes.txt",  # in one that is retired
    "checkpoints/8/notes.txt",  # in one that stays
    "checkpoints/3/model.pt",
    "checkpoints/16/model.pt",  # where one is yet to be saved
    "checkpoints/2024/model.pt",
    "checkpoints/paper.unfinished/draft.tex",
    "tensorboard/notes.txt",
)
either_place = pytest.mark.parametrize("scheme", ["", "flaky://"])


def add_strangers(folder, names=STRANGERS):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def missing_strangers(folder, names=STRANGERS):
    return {name.encode() for name in names} - {*contents(folder).values()}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("whole"), CONFIG)


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    class ThreeEpochs(Progress):
        def measured(self, rows):
            if len(rows) == 3:
                signal.raise_signal(signal.SIGTERM)

    return trained(tmp_path_factory.mktemp("begun"), CONFIG, ThreeEpochs()).path


@either_place
def test_a_run_keeps_every_file_that_is_not_its_own(tmp_path, begun, whole, scheme):
    add_strangers(shutil.copytree(begun, path := tmp_path / "run"))
    trained(f"{scheme}{path}", CONFIG, watcher := Watcher())
    run = Run.open(path)
    assert results(run) == results(whole) and run.kept_epochs() == whole.kept_epochs()
    assert not missing_strangers(path)
    assert all(note.startswith("Waiting for the last") for note in watcher.notes)  # on a slow day
    moved = {name for name in STRANGERS if not (path / name).exists()}
    assert moved == {"checkpoints/12/notes.txt", "checkpoints/16/model.pt"}


def test_a_damaged_checkpoint_at_an_address_is_set_aside_there(tmp_path, whole):
    path = shutil.copytree(whole.path, tmp_path / "run")
    (path / "checkpoints/48/_METADATA").write_text("torn")
    (path / "metrics.kept-1.jsonl").write_text("earlier")
    before = [*contents(path / "checkpoints/48").values(), b"earlier"]
    before.append((path / "metrics.jsonl").read_bytes())
    trained(f"flaky://{path}", CONFIG)
    after = [*contents(path / "checkpoints/48.damaged-1").values()]
    after += [file.read_bytes() for file in path.glob("metrics.kept-*")]
    assert sorted(after) == sorted(before) and results(Run.open(path)) == results(whole)


@either_place
def test_checkpoints_without_rows_or_summary_are_not_taken_for_a_cut_upload(
    tmp_path, whole, scheme
):
    path = shutil.copytree(whole.path, tmp_path / "run")
    (path / "metrics.jsonl").unlink(), (path / "summary.json").unlink()
    with pytest.raises(UserError, match="Restore it"):
        trained(f"{scheme}{path}", CONFIG)
    assert Run.open(path).checkpoints.steps() == whole.checkpoints.steps()


def test_a_start_that_fails_removes_only_what_it_made(tmp_path):
    names = STRANGERS[-2:]

    class Failing(Progress):
        def started(self, *_):
            add_strangers(tmp_path, names)
            raise RuntimeError

    with pytest.raises(RuntimeError):
        trained(tmp_path, CONFIG, Failing())
    assert not missing_strangers(tmp_path, names) and not (tmp_path / "config.json").exists()


@pytest.mark.parametrize("schemes", [("", "file://"), ("file://", ""), ("local://", "file://")])
def test_a_folder_has_one_lock_however_it_is_named(tmp_path, schemes):
    errors = []

    def second():
        with pytest.raises(UserError) as raised:
            trained(f"{schemes[1]}{tmp_path}")
        errors.append(str(raised.value))

    class First(Watcher):
        def started(self, *_):
            (thread := threading.Thread(target=second)).start()
            thread.join()

    trained(f"{schemes[0]}{tmp_path}", progress=First(stop_at=1))
    assert "Another process is writing" in errors[0]


class Cleaner:
    """Deletes, truncates or ages files of the copy, at some of the moments that it is offered."""

    def __init__(self, monkeypatch, seed):
        self.chance, self.lock = random.Random(seed), threading.Lock()
        self.folder, self.strikes, self.harmed = None, set(), 0
        places = [(flaky.Flaky, name) for name in ("ls", "cat_file", "pipe_file", "rm_file")]
        places += [(buckets, "write_locally"), (checkpoints, "_files"), (Run, "metrics")]
        for owner, name in [*places, (Checkpoints, "steps"), (Checkpoints, "_restore")]:
            monkeypatch.setattr(owner, name, self.before(getattr(owner, name)))

    def before(self, function):
        @functools.wraps(function)
        def wrapped(*given, **options):
            with self.lock:
                self.strikes = {moments - 1 for moments in self.strikes}
                if self.folder and 0 in self.strikes:
                    self.strike()
            return function(*given, **options)

        return wrapped

    def arm(self, folder):
        """As often while the run is read and recovered as while it trains."""
        ends = self.chance.choice([(1, 60), (60, 300)])
        self.folder, self.strikes = folder, {self.chance.randint(*ends) for _ in range(2)}

    def strike(self):
        share = self.chance.choice([0.1, 0.5, 1])
        for place, _, names in os.walk(self.folder):
            for file in [Path(place, n) for n in names if self.chance.random() < share]:
                with contextlib.suppress(FileNotFoundError):
                    shorter = self.chance.randint(0, file.stat().st_size)
                    harms = [(os.unlink,), (os.truncate, shorter), (os.utime, (0, 0))]
                    harm, *how = self.chance.choice(harms)
                    harm(file, *how)
                    self.harmed += 1
        if self.chance.random() < 0.1:
            shutil.rmtree(self.folder, ignore_errors=True)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 25))]
)
def test_a_cleaner_of_the_copy_costs_the_address_nothing(tmp_path, monkeypatch, begun, whole, seed):
    add_strangers(shutil.copytree(begun, path := tmp_path / "run"))
    address, cleaner = f"flaky://{path}", Cleaner(monkeypatch, seed)
    logs, permanent = {}, {}
    for _ in range(5):
        cleaner.arm(local_path(address))
        stop_at = 4 * len(Run.open(path).metrics()) + cleaner.chance.randint(1, 7)
        with contextlib.suppress(Exception):  # the run may fail, and must lose nothing
            co_jax.training.train(CONFIG, address, Watcher(stop_at), dataset=tiny.dataset())
        cleaner.folder = None

        run, now = Run.open(path, model=MODEL), contents(path)
        assert results(run) == results(whole)[: len(run.metrics())]
        assert all(now[file].startswith(content) for file, content in logs.items())
        assert permanent.items() <= now.items() and not missing_strangers(path)
        assert not [*path.glob("**/*damaged*"), *path.glob("metrics.kept*")]
        assert {run.epoch_of("best"), run.epoch_of("final")} <= {*run.kept_epochs()}
        for step in run.checkpoints.steps():
            run.checkpoints.load(step)
        logs = {file: now[file] for file in [path / "metrics.jsonl", *path.glob("tensorboard/*")]}
        for epoch in range(2, len(run.metrics()) + 1, 2):
            permanent |= contents(path / f"checkpoints/{4 * epoch}") or pytest.fail("It is gone.")
    assert cleaner.harmed
    run = trained(address, CONFIG)
    assert results(run) == results(Run.open(path)) == results(whole)
    assert checkpoints.digest(run.classifier("final").variables) == whole.weights_sha256_at(48)


def test_a_file_that_is_cut_before_its_checksum_is_taken_is_not_sent(tmp_path, begun, monkeypatch):
    def cut_first(folder, checksums=checkpoints._checksums):
        os.truncate(max(contents(folder), key=os.path.getsize), 10)
        return checksums(folder)

    path = shutil.copytree(begun, tmp_path / "run")
    monkeypatch.setattr(checkpoints, "_checksums", cut_first)
    with pytest.raises(UserError, match="temporary folder was deleted or damaged"):
        trained(f"flaky://{path}", CONFIG)
    assert Run.open(path).checkpoints.steps() == Run.open(begun).checkpoints.steps()


def test_a_reader_mends_its_copy(whole):
    run = Run.open(f"flaky://{whole.path}", model=MODEL)
    run.classifier("final")
    for file in contents(run.path):
        os.truncate(file, 3)
    again = Run.open(run.address, model=MODEL)
    assert checkpoints.digest(again.classifier("final").variables) == whole.weights_sha256_at(48)


def test_a_users_file_whose_copy_is_harmed_is_moved_whole(tmp_path):
    (tmp_path / "report.html").write_text("my own page")
    page = local_path(f"flaky://{tmp_path}") / "report.html"

    class Cleaned(Outputs):
        def _write(self, *given):
            os.truncate(page, 2)
            super()._write(*given)

    Cleaned(renames=True).write({page: b"ours"})
    assert (tmp_path / "report.kept-1.html").read_text() == "my own page"
    assert (tmp_path / "report.html").read_text() == "ours"


@pytest.mark.parametrize("moment", ["while it is opened", "afterwards"])
def test_a_reader_that_the_writer_overtakes_gets_the_later_state(
    tmp_path, monkeypatch, begun, whole, moment
):
    path, listing = shutil.copytree(begun, tmp_path / "run"), remote.Store.listing

    def overtake():
        shutil.rmtree(path)
        shutil.copytree(whole.path, path, ignore=shutil.ignore_patterns("12"))

    def overtaken(store, folder):
        if folder.name == "checkpoints":
            monkeypatch.setattr(remote.Store, "listing", listing)
            overtake()
        return listing(store, folder)

    if moment != "afterwards":
        monkeypatch.setattr(remote.Store, "listing", overtaken)
    run = Run.open(f"flaky://{path}")
    overtake()
    assert run.snapshot("final").summary() == whole.summary()


def test_an_address_that_was_deleted_is_not_found_again(tmp_path, begun):
    path = shutil.copytree(begun, tmp_path / "run")
    Run.open(f"flaky://{path}")
    shutil.rmtree(path)
    with pytest.raises(UserError, match="is not a run folder"):
        Run.open(f"flaky://{path}")


def test_a_sweep_neither_copies_nor_loses_the_users_files(tmp_path, tiny_npz, capsys, monkeypatch):
    address, read, cat = f"flaky://{tmp_path}", [], flaky.Flaky.cat_file
    command(capsys, "sweep", *test_sweep.flags(tiny_npz, address, "--seeds=1"))
    (run,) = (f"runs/{each.name}" for each in (tmp_path / "runs").iterdir())
    names = ["runs/big.tar", "runs/mine/big.tar", "figures/big.tar", "results.big.tar"]
    names += [f"{run}/{place}big.tar" for place in ("", "evaluations/", "checkpoints/16/")]
    add_strangers(tmp_path, names)
    before = contents(tmp_path / "runs")
    for file in contents(local_path(address)):
        file.unlink()
    monkeypatch.setattr(
        flaky.Flaky, "cat_file", lambda *given: read.append(given[1]) or cat(*given)
    )
    assert "2 runs, 1 to do" in command(capsys, "sweep", *test_sweep.flags(tiny_npz, address))[1]
    wipe()
    Run.open(f"{address}/{run}", model=MODEL).classifier("final")
    assert read and not [name for name in read if "big" in name]
    assert before.items() <= contents(tmp_path).items() and not missing_strangers(tmp_path, names)


@pytest.mark.parametrize(
    ("error", "tries"),
    [
        (OSError("Forbidden: b/bucket/o\nThe caller has no access."), 1),  # as gcsfs has 403
        (type("HttpError", (Exception,), {"code": 401})("Anonymous caller"), 1),
        (OSError("Connection reset"), 13),
    ],
)
def test_google_cloud_storage_needs_no_grpc_and_a_refusal_is_final(monkeypatch, error, tries):
    switch, asked = "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", []

    class Plain(fsspec.AbstractFileSystem):
        def ls(self, name, **_):
            asked.append((type(self), name.partition("/")[0]))
            raise error

    class WithGrpc(Plain): ...

    gcsfs = SimpleNamespace(GCSFileSystem=WithGrpc, core=SimpleNamespace(GCSFileSystem=Plain))
    monkeypatch.setitem(sys.modules, "gcsfs", gcsfs)
    monkeypatch.setattr(fsspec, "get_filesystem_class", lambda _: WithGrpc)
    monkeypatch.delenv(switch, raising=False)
    with pytest.raises(UserError, match="Cannot reach gs://bucket/run"):
        Run.open("gs://bucket/run")
    assert asked == [(Plain, "bucket")] * tries and switch not in os.environ


class WithNoExtras(nn.Module):
    @nn.compact
    def __call__(self, images):
        extras = self.param("extras", nn.initializers.zeros, (0, 3))
        return nn.Dense(3)(images.reshape(len(images), -1)) + extras.sum(axis=0)


def test_a_model_with_a_parameter_of_size_0_trains_and_resumes(tmp_path):
    def train(workdir, progress):
        config = co_jax.options.make_config(
            "fgsm", model=WithNoExtras(), epochs=2, validation=8, overrides=tiny.SETTINGS
        )
        co_jax.training.train(config, workdir, progress, dataset=tiny.dataset())
        return Run.open(workdir, model=WithNoExtras())

    train(tmp_path / "resumed", Watcher(stop_at=4))
    resumed = train(tmp_path / "resumed", None)
    assert results(resumed) == results(train(tmp_path / "whole", None))
    assert resumed.classifier("final").variables["params"]["extras"].shape == (0, 3)


def test_arrays_with_no_elements_keep_their_shapes_and_types(tmp_path):
    tree = {"a": {"b": np.zeros((2, 0), jnp.bfloat16)}, "c": np.zeros(0, bool), "d": np.arange(3)}
    Checkpoints(tmp_path).save(1, tree, {"note": 1})
    arrays, notes = Checkpoints(tmp_path).load(1)
    assert checkpoints.digest(arrays) == checkpoints.digest(tree) and notes["note"] == 1
    assert "empty_arrays" not in notes


@pytest.mark.parametrize(
    ("error", "blames_the_disk"),
    [
        (OSError(28, "No space left on device"), True),
        (ValueError("Error writing [os_error_code='122']"), True),
        (ValueError("Cannot save this type"), False),
        (OSError(24, "Too many open files"), False),
    ],
)
def test_the_disk_is_blamed_only_for_its_own_faults(tmp_path, monkeypatch, error, blames_the_disk):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("orbax.checkpoint.Checkpointer.save", fail)
    with pytest.raises(UserError, match="Could not save") as raised:
        Checkpoints(tmp_path).save(1, {"a": np.ones(1)}, {})
    assert ("Free some space" in str(raised.value)) == blames_the_disk
