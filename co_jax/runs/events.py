"""Metrics as TensorBoard events, without TensorFlow."""

import io
import time
from collections.abc import Sequence
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from co_jax.runs.history import Row
from co_jax.storage.files import append

FOLDER = "tensorboard"


class EventLog:
    """Each process adds a file and changes none, so a TensorBoard that is open follows."""

    def __init__(self, run_path: Path) -> None:
        self.folder = run_path / FOLDER
        self._file = self.folder / f"events.out.tfevents.{time.time():.6f}.co_jax"
        self._content = b""

    def add(self, rows: Sequence[Row]) -> None:
        if not rows:
            return
        now, events, records = time.time(), [], io.BytesIO()
        if not self._content:
            # Readers then forget what earlier files hold from this epoch on. They skip the first.
            log = SessionLog(status=SessionLog.START)
            start = Event(wall_time=now, step=rows[0]["epoch"], session_log=log)
            events += [Event(wall_time=now, file_version="brain.Event:2"), start, start]
        for row in rows:
            values = [
                Summary.Value(tag=name, simple_value=value)
                for name, value in row.items()
                if isinstance(value, float)
            ]
            events.append(Event(wall_time=now, step=row["epoch"], summary=Summary(value=values)))
        for event in events:
            RecordWriter(records).write(event.SerializeToString())
        self.folder.mkdir(exist_ok=True)
        self._content = append(self._file, self._content, records.getvalue())
