"""Where a run goes on from, and the mending of what a kill left.

The writer saves checkpoints in batches, and then appends their rows. The last checkpoint of a batch
holds those rows too, so a kill at any moment leaves no row missing or doubled.
"""

import contextlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from co_jax.errors import require
from co_jax.runs.checkpoints import IN_TRANSIT, Checkpoint, UnusableCheckpointError
from co_jax.runs.events import EventLog
from co_jax.runs.history import Row, to_line
from co_jax.runs.run import CONFIG, METRICS, SUMMARY, Run
from co_jax.storage import buckets
from co_jax.storage.files import unused_name, write_atomically
from co_jax.storage.remote import PARTIAL


class Recovered(NamedTuple):
    checkpoint: Checkpoint | None
    rows: list[Row]  # up to it
    cut_short: list[int]  # the steps that were removed
    set_aside: dict[int, Path]


def batch_notes(rows: list[Row] | None) -> dict[str, Any]:
    """For a checkpoint: its batch's rows if it is the last, and None if others are to follow."""
    return {"batch_rows": json.dumps(rows)}


def _batch_rows(checkpoint: Checkpoint) -> list[Row] | None:
    return json.loads(checkpoint.notes.get("batch_rows", "[]"))  # format 1 had no batches


def _may_be_a_cut_upload(run: Run, rows: int) -> bool:
    """One upload may hold many batches, and only its rows say that all of them arrived.

    A summary is sent before any checkpoint, and again after the rows. If it is missing, or ahead of
    them, they were lost in another way. A folder that was copied from a bucket has its lease.
    """
    with contextlib.suppress(FileNotFoundError, ValueError):
        summarised = json.loads((run.path / SUMMARY).read_bytes()).get("epoch") or 0
        return summarised <= run.first_epoch + rows and buckets.LEASE in buckets.names_in(run.path)
    return False


def leftovers(folder: Path, names: Iterable[str]) -> list[Path]:
    """Those of the writer's own files that a kill left half written."""
    found = filter(None, map(PARTIAL.fullmatch, names))
    own = (CONFIG, METRICS, SUMMARY, buckets.CHECKSUMS, IN_TRANSIT)
    return [folder / each[0] for each in found if each[1] in own]


def recover(run: Run, note: Callable[[str], None]) -> Recovered:
    """The newest whole checkpoint that the rows reach. It changes nothing before it has checked."""
    try:
        found, logged, damaged = _find(run)
    finally:
        buckets.require_intact(run.path / METRICS)
    run.checkpoints.remove_unfinished()
    run.checkpoints.remove(found.cut_short)
    for step, damage in damaged.items():
        found.set_aside[step] = run.checkpoints.set_aside(step)
        note(f"{damage} It is set aside as {found.set_aside[step].name}.")
    for partial in leftovers(run.path, buckets.names_in(run.path)):
        partial.unlink(missing_ok=True)
    _mend_logs(run, logged, found.rows, note)
    return found


def _find(run: Run) -> tuple[Recovered, list[Row], dict[int, UnusableCheckpointError]]:
    """Also gives the rows that were logged, and the damaged checkpoints."""
    logged, checkpoints = run.metrics(), run.checkpoints
    require(
        checkpoints.steps() or not logged or checkpoints.has_set_aside(),
        f"{run.path} has metrics but no checkpoints. Restore them, or name another `workdir`.",
    )
    logged_step = logged[-1]["step"] if logged else run.first_epoch * run.steps_per_epoch
    cut_short: list[int] = []
    found, damaged = Recovered(None, [], cut_short, {}), {}
    may_be_cut = _may_be_a_cut_upload(run, len(logged))
    for step in reversed(checkpoints.steps()):
        if may_be_cut and step > logged_step + run.steps_per_epoch:
            cut_short.append(step)
            continue
        try:
            checkpoint = checkpoints.load(step)
        except UnusableCheckpointError as error:
            damaged[step] = error
            continue
        batch = _batch_rows(checkpoint)
        if batch is None and step > logged_step:
            cut_short.append(step)
            continue
        rows = [*logged, *(row for row in batch or [] if row["step"] > logged_step)]
        found = Recovered(checkpoint, [row for row in rows if row["step"] <= step], cut_short, {})
        # No kill leaves a gap, and going on would skip recorded epochs.
        reached = run.first_epoch + len(found.rows)
        require(
            step <= (reached + 1) * run.steps_per_epoch
            and (not found.rows or found.rows[-1]["epoch"] == reached),
            f"{run.path / METRICS} ends at epoch {logged_step // run.steps_per_epoch}, short of "
            "the checkpoints. Restore it, or name another `workdir`.",
        )
        break
    return found, logged, damaged


def _mend_logs(run: Run, logged: list[Row], rows: list[Row], note: Callable[[str], None]) -> None:
    metrics = run.path / METRICS
    if dropped := logged[len(rows) :]:
        copy = unused_name(metrics, "kept")
        write_atomically(copy, "".join(map(to_line, logged)))
        note(
            f"No whole checkpoint reaches epoch {dropped[0]['epoch']}, so training repeats it and "
            f"all after it. The metrics up to epoch {dropped[-1]['epoch']} are kept in {copy.name}."
        )
    events = EventLog(run.path)
    events.add(rows[len(logged) :] if buckets.names_in(events.folder) else rows)
    write_atomically(metrics, "".join(map(to_line, rows)))
