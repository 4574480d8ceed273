"""Metrics as TensorBoard events, without TensorFlow."""

import io
import time
from collections.abc import Iterable

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from co_jax.runs.history import Row

EVENTS = "tensorboard/events.out.tfevents.0.co_jax"


def _encode(events: Iterable[Event]) -> bytes:
    buffer = io.BytesIO()
    writer = RecordWriter(buffer)
    for event in events:
        writer.write(event.SerializeToString())
    return buffer.getvalue()


def header() -> bytes:
    return _encode([Event(wall_time=time.time(), file_version="brain.Event:2")])


def scalars(row: Row) -> bytes:
    """The row's measurements, against its epoch."""
    values = [
        Summary.Value(tag=name, simple_value=value)
        for name, value in row.items()
        if isinstance(value, float)
    ]
    return _encode([Event(wall_time=time.time(), step=row["epoch"], summary=Summary(value=values))])
