"""The one writer of a run folder. It works in the background, at the pace that the disk sets.

Epochs that end while it is busy go out together, with only the checkpoints that are still worth
keeping. Their rows follow, so the latest row, the best and those around a collapse always have one.
"""

import threading
import time
from typing import NamedTuple, Self

import jax

from co_jax.runs.checkpoints import digest
from co_jax.runs.events import EventLog
from co_jax.runs.history import Row, Summary, to_line
from co_jax.runs.recovery import Recovered, batch_notes
from co_jax.runs.run import METRICS, SUMMARY, Run
from co_jax.runs.uploads import Uploader
from co_jax.storage.files import append, write_json
from co_jax.types import PyTree

REST = 4  # times as long as a write took, since writing competes with the loop for the interpreter
WAITING_BYTES = 2 * 2**30  # with more than this unwritten, training waits for the disk


class HostState(NamedTuple):
    """A state on the host."""

    step: int
    state: PyTree
    weights_sha256: str
    epoch_seconds: float  # of training, in its epoch so far


class _Batch(NamedTuple):
    states: list[HostState]
    rows: list[Row]
    summary: Summary
    needed: set[int]  # steps


def _lines(rows: list[Row]) -> bytes:
    return "".join(map(to_line, rows)).encode()


class Writer:
    """A context, which ends when all is written. A failed write is raised by a later call."""

    def __init__(self, run: Run, recovered: Recovered, uploader: Uploader | None = None) -> None:
        self.uploader = uploader
        self.run, self.history = run, run.history_of(recovered.rows)
        self._events = EventLog(run.path)
        self._changed = threading.Condition()
        self._waiting: list[HostState] = []
        self._logged, self._lines = len(recovered.rows), _lines(recovered.rows)
        self._is_hurried = self._is_closed = False
        self._error: BaseException | None = None
        # The thread's own: the checkpoints that may yet be removed, and the two latest.
        steps = run.checkpoints.steps()
        self._removable = {step for step in steps if not self._is_permanent(step)}
        self._latest = steps[-2:]
        weights = recovered.checkpoint and digest(recovered.checkpoint.arrays["variables"])
        self._write_summary(self.history.summary(run.settings), weights)
        if uploader:
            uploader.begin(recovered)
        self._thread = threading.Thread(target=self._work, name="co_jax writer")

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        try:
            self._thread.join()
        finally:  # after a second Ctrl-C too, as the folder's lock must outlast the writing
            self._thread.join()
        self.check()

    def check(self) -> None:
        if self._error:
            raise self._error
        if self.uploader:
            self.uploader.check()

    def save(self, held: HostState, row: Row | None = None) -> None:
        """Hands over a state, with its row if it ends an epoch."""
        with self._changed:
            if row is not None:
                self.history.add(row | {"weights_sha256": held.weights_sha256})
            needed = self._needed_steps()
            self._waiting = [
                each
                for each in self._waiting
                if each.step != held.step and (each.step in needed or self._is_permanent(each.step))
            ]
            size = sum(leaf.nbytes for leaf in jax.tree.leaves(held.state))
            self._is_hurried = len(self._waiting) * size > WAITING_BYTES
            self._waiting.append(held)
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._is_hurried or self._error)
        self.check()

    def _needed_steps(self) -> set[int]:
        # With the last but one, a finished run has the same checkpoints on any disk.
        epochs = {*self.history.epochs_to_keep(), self.run.settings["epochs"] - 1}
        return {epoch * self.run.steps_per_epoch for epoch in epochs}

    def _is_permanent(self, step: int) -> bool:
        run = self.run
        epoch, batches = divmod(step, run.steps_per_epoch)
        is_periodic = epoch % run.settings["checkpoint_every"] == 0
        return not batches and (is_periodic or epoch == run.first_epoch)

    def _work(self) -> None:
        rest = 0.0
        try:
            while batch := self._take(rest):
                began = time.monotonic()
                self._write(batch)
                del batch  # its states need not wait in memory through the rest
                rest = min(
                    REST * (time.monotonic() - began), self.run.settings["checkpoint_seconds"]
                )
        except BaseException as error:  # and no later row gets ahead of the checkpoint that failed
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _take(self, rest: float) -> _Batch | None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_hurried or self._is_closed, rest)
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            rows, summary = self.history.rows, self.history.summary(self.run.settings)
            batch = _Batch(self._waiting, rows[self._logged :], summary, self._needed_steps())
            self._waiting, self._logged, self._is_hurried = [], len(rows), False
            self._changed.notify_all()
        return batch if batch.states else None

    def _write(self, batch: _Batch) -> None:
        run, last, saved = self.run, batch.states[-1], set()
        for held in batch.states:
            if held.step in self._latest:  # saved already, by a run that was stopped there
                continue
            notes = batch_notes(batch.rows if held is last else None)
            notes["epoch_seconds"] = held.epoch_seconds
            run.checkpoints.save(held.step, held.state, notes)
            saved.add(held.step)
            self._latest = [*self._latest[-1:], held.step]
            if not self._is_permanent(held.step):
                self._removable.add(held.step)
        self._events.add(batch.rows)  # first, as the recovery takes a row to mean that all is done
        self._lines = append(run.path / METRICS, self._lines, _lines(batch.rows))
        self._write_summary(batch.summary, last.weights_sha256)
        # Two of the latest stay, in case the newest is damaged.
        unneeded = self._removable - batch.needed - set(self._latest)
        if self.uploader:
            self.uploader.offer(saved, retired=unneeded)
        else:
            run.checkpoints.remove(unneeded)
        self._removable -= unneeded

    def _write_summary(self, summary: Summary, weights_sha256: str | None) -> None:
        write_json(self.run.path / SUMMARY, summary | {"weights_sha256": weights_sha256})
