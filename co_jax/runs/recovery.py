"""Where a run goes on from, and the mending of what a kill left.

The writer saves checkpoints in batches, and then appends their rows. The last checkpoint of a batch
holds those rows too, so a kill at any moment leaves no row missing or doubled.
"""

import contextlib
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from co_jax._core.buckets import mirror_of
from co_jax._core.files import unused_name, write_atomically
from co_jax._core.remote import PARTIAL_SUFFIX
from co_jax.errors import require
from co_jax.runs.checkpoints import Checkpoint, UnusableCheckpointError
from co_jax.runs.events import EventLog
from co_jax.runs.history import Row, to_line
from co_jax.runs.run import METRICS, SUMMARY, Run


class Recovered(NamedTuple):
    checkpoint: Checkpoint | None
    rows: list[Row]  # up to it


def batch_notes(rows: list[Row] | None) -> dict[str, Any]:
    """For a checkpoint: its batch's rows if it is the last, and None if others are to follow."""
    return {"batch_rows": json.dumps(rows)}


def _batch_rows(checkpoint: Checkpoint) -> list[Row] | None:
    return json.loads(checkpoint.notes.get("batch_rows", "[]"))  # format 1 had no batches


def _may_be_a_cut_upload(run: Run, rows: int) -> bool:
    """One upload may hold many batches, and only its rows say that all of them arrived.

    The summary is sent after the rows. If it is ahead of them, they were lost in another way.
    """
    summarised = 0
    with contextlib.suppress(FileNotFoundError, ValueError):
        summarised = json.loads((run.path / SUMMARY).read_bytes()).get("epoch") or 0
    return mirror_of(run.path) is not None and summarised <= run.first_epoch + rows


def recover(run: Run, tell: Callable[[str], None]) -> Recovered:
    """The newest whole checkpoint that the rows reach. It changes nothing before it has checked."""
    logged, checkpoints = run.metrics(), run.checkpoints
    require(
        checkpoints.steps() or not logged or checkpoints.has_set_aside(),
        f"{run.path} has metrics but no checkpoints. Restore them, or name another `workdir`.",
    )
    logged_step = logged[-1]["step"] if logged else run.first_epoch * run.steps_per_epoch
    found, damaged, cut_short = Recovered(None, []), {}, []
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
        found = Recovered(checkpoint, [row for row in rows if row["step"] <= step])
        # No kill leaves a gap, and going on would skip recorded epochs.
        reached = run.first_epoch + len(found.rows)
        require(
            step <= (reached + 1) * run.steps_per_epoch
            and (not found.rows or found.rows[-1]["epoch"] == reached),
            f"{run.path / METRICS} ends at epoch {logged_step // run.steps_per_epoch}, short of "
            "the checkpoints. Restore it, or name another `workdir`.",
        )
        break

    checkpoints.remove_unfinished()
    checkpoints.remove(cut_short)
    for step, damage in damaged.items():
        tell(f"{damage} It is set aside as {checkpoints.set_aside(step).name}.")
    for partial in run.path.glob(f".*{PARTIAL_SUFFIX}"):
        partial.unlink()
    _mend_logs(run, logged, found.rows, tell)
    return found


def _mend_logs(run: Run, logged: list[Row], rows: list[Row], tell: Callable[[str], None]) -> None:
    metrics = run.path / METRICS
    if dropped := logged[len(rows) :]:
        copy = unused_name(metrics, "kept")
        write_atomically(copy, metrics.read_bytes())
        tell(
            f"No whole checkpoint reaches epoch {dropped[0]['epoch']}, so training repeats it and "
            f"all after it. The metrics up to epoch {dropped[-1]['epoch']} are kept in {copy.name}."
        )
    with contextlib.closing(EventLog(run.path)) as events:
        events.add(rows[len(logged) :] if events.folder.exists() else rows)
    write_atomically(metrics, "".join(map(to_line, rows)))
