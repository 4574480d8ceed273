"""The one writer of a run folder.

An epoch's checkpoint is written before its row, and a resumed run drops the rows that are past its
checkpoint, so a kill at any moment leaves no row missing or doubled.
"""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import filelock

from co_jax import devices, settings
from co_jax.config import FREE_ON_RESUME, Config
from co_jax.data.description import DataDescription
from co_jax.errors import UserError, require
from co_jax.files import PARTIAL_SUFFIX, write_atomically, write_json
from co_jax.parts import is_same_part
from co_jax.runs import events, history
from co_jax.runs.checkpoints import Checkpoint, DamagedCheckpointError, digest
from co_jax.runs.history import Row
from co_jax.runs.run import CONFIG, FORMAT_VERSION, METRICS, SUMMARY, Run
from co_jax.types import PyTree

LOCK = ".lock"
PACKAGES = ("co_jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def environment() -> dict[str, Any]:
    """What an exact repeat needs to be the same."""
    versions = {name: importlib.metadata.version(name) for name in PACKAGES}
    return {"python": platform.python_version(), **versions, "devices": devices.describe()}


def check_folder(path: Path) -> None:
    """Refuses a path that holds anything but a run."""
    if (path / CONFIG).is_file():
        Run.open(path)
    elif path.exists():
        require(path.is_dir(), f"{path} is a file. Name a folder with --workdir.")
        names = [file.name for file in path.iterdir()]
        require(
            all(name == LOCK or name.endswith(PARTIAL_SUFFIX) for name in names),
            f"{path} holds other things than a run. Name a new or empty folder with --workdir.",
        )


@contextlib.contextmanager
def claim(
    path: Path, config: Config, data: DataDescription, steps_per_epoch: int
) -> Iterator["Writer"]:
    """Locks a folder, and starts a run in it or checks the one that is there."""
    created = [folder for folder in [path, *path.parents] if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path / LOCK, blocking=False).acquire()
    except filelock.Timeout:
        raise UserError(
            f"Another process is writing to {path}. Wait for it, or name another --workdir."
        ) from None
    is_new = not (path / CONFIG).exists()
    run = Run(path, settings.to_plain(config), data, steps_per_epoch)
    with lock, ThreadPoolExecutor(max_workers=1) as background:
        writer = Writer(run, background)
        try:
            _create(run) if is_new else _check_same(run)
            try:
                yield writer
            finally:
                writer.wait()
        except Exception:
            # A run that failed before it saved anything must not block the corrected command.
            if is_new and not run.checkpoints.steps():
                _remove(path, created)
            raise


def _create(run: Run) -> None:
    saved = {
        "format_version": FORMAT_VERSION,
        "config": run.settings,
        "data": dataclasses.asdict(run.data),
        "steps_per_epoch": run.steps_per_epoch,
        "environment": environment(),
    }
    write_json(run.path / CONFIG, saved)


def _remove(path: Path, created: list[Path]) -> None:
    for name in ("checkpoints", "tensorboard"):
        shutil.rmtree(path / name, ignore_errors=True)
    for name in (CONFIG, METRICS, SUMMARY, LOCK):
        (path / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # another run may have moved in beside this one
        for folder in created:
            folder.rmdir()


def _check_same(run: Run) -> None:
    old = Run.open(run.path)
    changes = settings.differences(old.settings, run.settings)
    names = ("method_name", "model_name")
    respelled = [key for key in names if is_same_part(old.settings[key], run.settings[key])]
    refused = [text for path, text in changes.items() if path not in (*FREE_ON_RESUME, *respelled)]
    require(
        not refused,
        f"{run.path} holds a run with another configuration ({'; '.join(refused)}). "
        "Repeat its command to resume it, or name another --workdir.",
    )
    old.check_data(run.settings["data"], run.data.digest)
    if changes:
        saved = json.loads((run.path / CONFIG).read_bytes())
        write_json(run.path / CONFIG, saved | {"config": run.settings})


class Writer:
    """Writes in the background and in order. A failed write is raised by a later call."""

    def __init__(self, run: Run, background: ThreadPoolExecutor) -> None:
        self.run = run
        self._background = background
        self._pending: list[Future[None]] = []
        self._rows: list[Row] = []
        self._weights_sha256: str | None = None
        self._failed = False

    def resume(self, tell: Callable[[str], None]) -> tuple[Checkpoint | None, list[Row]]:
        """The newest whole checkpoint and the rows up to it. Mends what a kill left."""
        checkpoints, path = self.run.checkpoints, self.run.path
        self._check_rows_match_checkpoints()
        checkpoints.remove_unfinished()
        for partial in path.glob(f".*{PARTIAL_SUFFIX}"):
            partial.unlink()
        checkpoint, step = None, 0
        for candidate in reversed(checkpoints.steps()):
            try:
                checkpoint, step = checkpoints.load(candidate), candidate
                self._weights_sha256 = digest(checkpoint.arrays["variables"])
                break
            except DamagedCheckpointError as error:
                tell(f"{error} It is set aside as {checkpoints.set_aside(candidate).name}.")
        self._tell_of_changed_environment(tell)

        self._rows = [row for row in self.run.metrics() if row["step"] <= step]
        write_atomically(path / METRICS, "".join(map(history.to_line, self._rows)))
        (path / events.EVENTS).parent.mkdir(exist_ok=True)
        scalars = b"".join(map(events.scalars, self._rows))
        write_atomically(path / events.EVENTS, events.header() + scalars)
        self._write_summary()
        return checkpoint, list(self._rows)

    def save(self, step: int, state: PyTree, notes: dict[str, Any]) -> None:
        """`state` must be on the host. At most one waits in memory."""
        self.wait()

        def write() -> None:
            self.run.checkpoints.save(step, state, notes)
            self._weights_sha256 = digest(state.variables)
            self._tidy()

        self._submit(write)

    def log(self, row: Row) -> None:
        """Appends the row of the checkpoint that was saved last."""

        def write() -> None:
            full = row | {"weights_sha256": self._weights_sha256}
            with (self.run.path / METRICS).open("a", encoding="utf-8") as file:
                file.write(history.to_line(full))
                file.flush()
                os.fsync(file.fileno())
            with (self.run.path / events.EVENTS).open("ab") as file:
                file.write(events.scalars(full))
            self._rows.append(full)
            self._tidy()

        self._submit(write)

    def wait(self) -> None:
        pending, self._pending = self._pending, []
        for future in pending:
            future.result()

    def _check_rows_match_checkpoints(self) -> None:
        """No kill leaves either of these, and going on would erase or skip recorded epochs."""
        run = self.run
        rows, steps = run.metrics(), run.checkpoints.steps()
        logged = rows[-1]["epoch"] if rows else run.first_epoch
        require(
            steps or not rows or run.checkpoints.has_set_aside(),
            f"{run.path} has metrics but no checkpoints. Restore them, or name another --workdir.",
        )
        require(
            max(steps, default=0) <= (logged + 1) * run.steps_per_epoch,
            f"{run.path / METRICS} ends at epoch {logged}, short of the checkpoints. "
            "Restore it, or name another --workdir.",
        )

    def _submit(self, write: Callable[[], None]) -> None:
        def unless_failed() -> None:
            if not self._failed:  # a row must never get ahead of a checkpoint that failed
                self._failed = True
                write()
                self._failed = False

        self._pending.append(self._background.submit(unless_failed))

    def _tidy(self) -> None:
        self._write_summary()
        run = self.run
        epochs = history.epochs_to_keep(self._rows, run.settings["checkpoint_every"])
        if run.settings["fork"]:
            epochs.add(run.settings["fork"]["epoch"])
        # Two of the latest, in case the newest is damaged.
        latest = set(run.checkpoints.steps()[-2:])
        run.checkpoints.keep_only({epoch * run.steps_per_epoch for epoch in epochs} | latest)

    def _write_summary(self) -> None:
        summary = history.summarize(self._rows, self.run.settings)
        write_json(self.run.path / SUMMARY, summary | {"weights_sha256": self._weights_sha256})

    def _tell_of_changed_environment(self, tell: Callable[[str], None]) -> None:
        before = json.loads((self.run.path / CONFIG).read_bytes())["environment"]
        if changes := settings.differences(before, environment()):
            tell(
                f"The run began on other devices or versions ({'; '.join(changes.values())}), "
                "so it will not repeat an unbroken run bit for bit."
            )
