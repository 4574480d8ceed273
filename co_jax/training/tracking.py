"""Hands each epoch's row to the user's function once, however often the run is resumed."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from pathlib import Path

from co_jax.runs.history import Row
from co_jax.storage import buckets
from co_jax.storage.files import write_atomically
from co_jax.storage.remote import UnreachableError

RECORD = "on_epoch.txt"  # the last epoch that was handed over
OnEpoch = Callable[[Row], object]


class Tracker:
    """A row may be handed over before it is saved. If it is trained again, it is passed over."""

    def __init__(self, on_epoch: OnEpoch, run_path: Path) -> None:
        self.on_epoch, self.record, self.epoch = on_epoch, run_path / RECORD, 0
        buckets.refresh(run_path, RECORD)
        with contextlib.suppress(FileNotFoundError, ValueError):
            self.epoch = int(self.record.read_bytes())

    def __call__(self, rows: Sequence[Row]) -> None:
        for row in [row for row in rows if row["epoch"] > self.epoch]:
            self.on_epoch(copy.deepcopy(row))
            self.epoch = row["epoch"]
            with contextlib.suppress(UnreachableError):  # a bucket's outage stops no training
                write_atomically(self.record, f"{self.epoch}\n")
