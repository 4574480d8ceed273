"""Takes a folder for one run, which no other process may then write."""

import contextlib
import dataclasses
import importlib.metadata
import json
import platform
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from co_jax import __version__, devices, settings
from co_jax.config import FREE_ON_RESUME, Config
from co_jax.data.description import DataDescription
from co_jax.errors import UserError, require
from co_jax.files import PARTIAL_SUFFIX, write_json
from co_jax.parts import is_same_part
from co_jax.runs.formats import FORMAT_VERSION
from co_jax.runs.run import CONFIG, METRICS, SUMMARY, Run

LOCK = ".lock"
PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def environment() -> dict[str, Any]:
    """What an exact repeat needs to be the same."""
    versions = {"co_jax": __version__}  # a checkout runs without being installed
    versions |= {name: importlib.metadata.version(name) for name in PACKAGES}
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
def claim(path: Path, config: Config, data: DataDescription, steps_per_epoch: int) -> Iterator[Run]:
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
    with lock:
        try:
            _create(run) if is_new else _check_same(run)
            yield run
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
    saved = json.loads((run.path / CONFIG).read_bytes())
    is_growing = old.summary()["status"] != "finished"  # and so gets checkpoints of this format
    if changes or (is_growing and saved["format_version"] < FORMAT_VERSION):
        current = {"format_version": FORMAT_VERSION, "config": run.settings}
        write_json(run.path / CONFIG, saved | current)


def changed_environment(run: Run) -> list[str]:
    before = json.loads((run.path / CONFIG).read_bytes())["environment"]
    return list(settings.differences(before, environment()).values())
