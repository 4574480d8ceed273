"""Takes a folder for one run, which no other process may then write."""

import contextlib
import importlib.metadata
import json
import platform
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from co_jax import __version__, devices, settings
from co_jax.errors import UserError, require
from co_jax.options.config import FREE_ON_RESUME, LABELS
from co_jax.options.presets import RECIPES
from co_jax.options.resolve import KINDS, needs_own_code
from co_jax.options.user_code import is_users_own
from co_jax.runs.formats import FORMAT_VERSION, changed_traces, comparable
from co_jax.runs.run import CONFIG, METRICS, SUMMARY, Run
from co_jax.storage import buckets
from co_jax.storage.files import write_json
from co_jax.storage.remote import PARTIAL

OPTAX = "optimizer.digest"  # it follows Optax's own code too, so a change may be accepted
LOCK = ".lock"
PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def environment() -> dict[str, Any]:
    """What an exact repeat needs to be the same."""
    versions = {"co_jax": __version__}  # a checkout runs without being installed
    versions |= {name: importlib.metadata.version(name) for name in PACKAGES}
    return {"python": platform.python_version(), **versions, "devices": devices.describe()}


def check_folder(path: Path) -> None:
    """Refuses a path that holds anything but a run."""
    buckets.refresh(path, CONFIG)
    if (path / CONFIG).is_file():
        Run.open(path)
    else:
        require(not path.is_file(), f"{path} is a file. Name a folder with `workdir`.")
        names = buckets.names_in(path)
        require(
            all(name in (LOCK, buckets.LEASE) or PARTIAL.fullmatch(name) for name in names),
            f"{path} holds other things than a run. Name a new or empty folder with `workdir`.",
        )


@contextlib.contextmanager
def claim(run: Run, accept_edits: bool = False) -> Iterator[None]:
    """Locks the folder, and starts `run` in it or checks that the one there is the same."""
    path = run.path
    created = [folder for folder in [path, *path.parents] if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path / LOCK, blocking=False).acquire()
    except filelock.Timeout:
        raise UserError(
            f"Another process is writing to {path}. Wait for it, or name another `workdir`."
        ) from None
    is_new = not (path / CONFIG).exists()
    with lock:
        buckets.require_intact(path / CONFIG)
        try:
            _create(run) if is_new else _check_same(run, accept_edits)
            yield
        except Exception:
            # A run that failed before it saved anything must not block the corrected command.
            if is_new and not (run.checkpoints.steps() or buckets.size_of(path / METRICS)):
                _remove(path, created)
            raise


def _create(run: Run) -> None:
    saved = {
        "format_version": FORMAT_VERSION,
        "config": run.settings,
        "data": run.data.to_json(),
        "steps_per_epoch": run.steps_per_epoch,
        "environment": environment(),
        "code": run.code,
        "traces": run.traces,
    }
    write_json(run.path / CONFIG, saved)


def _remove(path: Path, created: list[Path]) -> None:
    for name in (CONFIG, METRICS, SUMMARY, LOCK):
        (path / name).unlink(missing_ok=True)
    for folder in (path / "checkpoints", *created):
        with contextlib.suppress(OSError):  # something else may have moved in
            folder.rmdir()


def _check_same(run: Run, accept_edits: bool) -> None:
    old = Run.open(run.path)
    changes = settings.differences(comparable(old.settings), comparable(run.settings))
    refused = [
        text for path, text in changes.items() if path not in (*FREE_ON_RESUME, *LABELS, OPTAX)
    ]
    require(
        not refused,
        f"{run.path} holds a run with another configuration ({'; '.join(refused)}). "
        f"To resume it, repeat its command{_undoing(old, changes)}, or name another `workdir`.",
    )
    old.check_data(run.settings["data"], run.data.digest)
    edited = edited_parts(old, run.settings, run.code or {}, run.traces)
    require(
        accept_edits or not edited,
        f"Your {' and '.join(edited)}'s code{' or settings' * ('optimizer' in edited)} is not what "
        f"{run.path} was trained with. Name another "
        "`workdir`, or pass `edited_code=accept` to go on with it all the same.",
    )


def _undoing(old: Run, changes: Mapping[str, str]) -> str:
    """The flags that take back a recipe's adjustments, which the run may have begun without."""
    saved, recipe = settings.flatten(old.settings), RECIPES.get(old.settings["recipe"])
    adjusted = recipe.adjustments.get(old.settings["method_name"], ()) if recipe else ()
    paths = [path for path in map(settings.path_of, adjusted) if path in changes and path in saved]
    values = (json.dumps(saved[path]).strip("[]").replace(" ", "") for path in paths)
    return "".join(
        f" with `overrides=['{path}={value}']`" for path, value in zip(paths, values, strict=True)
    )


def take_over(run: Run, note: Callable[[str], None]) -> None:
    """Records what has changed in a claimed run. Call it once its checkpoint has loaded."""
    old, file = Run.open(run.path), run.path / CONFIG
    saved, summary = json.loads(file.read_bytes()), old.summary()
    current = {"format_version": FORMAT_VERSION, "config": run.settings, "code": run.code}
    current |= {"first_format_version": old.first_format, "traces": run.traces}
    if edited_parts(old, run.settings, run.code or {}, run.traces):
        edit = {"after_epoch": summary["epoch"] or old.first_epoch, "code_before": old.code}
        current["edits"] = [*saved.get("edits", []), edit]
    elif old.code is None and run.code:
        note("This run did not record your code. What you named is taken to be what began it.")
    is_changed = comparable(old.settings) != comparable(run.settings) or run.traces
    is_growing = summary["status"] == "unfinished"  # and so gets checkpoints of this format
    if (is_changed or is_growing) and saved != saved | current:
        write_json(file, saved | current)


def edited_parts(
    run: Run, wanted: Mapping[str, Any], code: Mapping[str, str], traces: Mapping[str, str]
) -> list[str]:
    """Which of its parts are not the run's code. Without its record, names decide."""
    if run.code is not None:
        edited = [kind for kind in KINDS if run.code.get(kind) != code.get(kind)]
        is_same = run.settings["optimizer"].get("digest") == wanted["optimizer"].get("digest")
        edited += [] if is_same else ["optimizer"]
        return edited or changed_traces(run.traces, traces)
    return [kind for kind in code if not is_same_name(run.settings, wanted, kind)]


def is_same_name(saved: Mapping[str, Any], wanted: Mapping[str, Any], kind: str) -> bool:
    """A run from Python may have been saved under the name of the part that it replaced."""
    old, new = saved[f"{kind}_name"], wanted[f"{kind}_name"]
    return Path(old) == Path(new) or (needs_own_code(saved, kind) and not is_users_own(old))


def changed_environment(run: Run) -> list[str]:
    return list(settings.differences(Run.open(run.path).environment, environment()).values())
