"""Metrics as TensorBoard events, without TensorFlow."""

import time
from collections.abc import Sequence
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from co_jax.runs.history import Row

FOLDER = "tensorboard"


class EventLog:
    """Each process adds a file and changes none, so a TensorBoard that is open follows."""

    def __init__(self, run_path: Path) -> None:
        self.folder = run_path / FOLDER
        self._writer: EventFileWriter | None = None

    def add(self, rows: Sequence[Row]) -> None:
        if not rows:
            return
        if self._writer is None:
            self._writer = EventFileWriter(str(self.folder))
            # Readers then forget what earlier files hold from this epoch on. They skip the first.
            for _ in range(2):
                self._write(rows[0], session_log=SessionLog(status=SessionLog.START))
        for row in rows:
            values = [
                Summary.Value(tag=name, simple_value=value)
                for name, value in row.items()
                if isinstance(value, float)
            ]
            self._write(row, summary=Summary(value=values))
        self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _write(self, row: Row, **content: object) -> None:
        assert self._writer
        self._writer.add_event(Event(wall_time=time.time(), step=row["epoch"], **content))
