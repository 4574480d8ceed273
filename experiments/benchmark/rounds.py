"""Warms contenders up, times them in turn, and sums the rounds up."""

import contextlib
import dataclasses
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

from experiments.accelerator_check.workers import Worker, WorkerError

OURS = "co_jax"
TURN_SECONDS = 0.5  # quick work is repeated to fill a turn, and waited for once
REST_SECONDS = 0.25  # idle OpenMP threads spin for up to 0.2 s before they sleep


@dataclasses.dataclass
class Entry:
    name: str
    deterministic: bool | None
    worker: Worker
    error: str | None = None
    first_seconds: float = math.nan
    repeats: int = 1
    seconds: list[float] = dataclasses.field(default_factory=list)
    result: dict[str, float] = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def reporting_failure(self) -> Iterator[None]:
        """A rival that cannot run keeps its line in the results. Our own failure ends the run."""
        try:
            yield
        except WorkerError as error:
            if self.name == OURS:
                raise
            self.error = str(error)

    def turn(self) -> float:
        """Seconds for one piece of work."""
        self.worker.send("run", self.repeats)
        self.result, seconds = self.worker.receive()
        return seconds / self.repeats


def running(entries: Sequence[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.error is None]


def in_turn[T](sides: Sequence[T], round_index: int) -> list[T]:
    """Each round begins with the next side, so that none is always first."""
    first = round_index % len(sides)
    return [*sides[first:], *sides[:first]]


def summed_up(seconds: Sequence[float]) -> dict[str, Any]:
    median = statistics.median(seconds)
    spread = (max(seconds) - min(seconds)) / median
    return {"seconds": list(seconds), "median_seconds": median, "spread": spread}


def first_calls(entries: Sequence[Entry]) -> None:
    """Compiles. Deterministic kernels are not chosen by timing, so they can compile meanwhile."""
    background = [entry for entry in running(entries) if entry.deterministic]
    for entry in background:
        entry.worker.send("run", 1)
    for entry in sorted(running(entries), key=lambda entry: bool(entry.deterministic)):
        with entry.reporting_failure():
            is_sent = entry.deterministic
            entry.first_seconds = entry.worker.receive().seconds if is_sent else entry.turn()


def race(entries: Sequence[Entry], warm_ups: int, rounds: int) -> list[dict[str, Any]]:
    """Each entry's figures. A rival's ratio is to our entry with the same kind of kernels."""
    first_calls(entries)
    for entry in running(entries):
        with entry.reporting_failure():
            quickest = min((entry.turn() for _ in range(warm_ups)), default=entry.first_seconds)
            entry.repeats = math.ceil(TURN_SECONDS / quickest)
    for index in range(rounds):
        for entry in running(in_turn(entries, index)):
            time.sleep(REST_SECONDS)
            with entry.reporting_failure():
                entry.seconds.append(entry.turn())
    ours = {entry.deterministic: entry for entry in entries if entry.name == OURS}
    return [_figures(entry, ours[entry.deterministic]) for entry in entries]


def _figures(entry: Entry, ours: Entry) -> dict[str, Any]:
    identity = {"name": entry.name, "deterministic": entry.deterministic}
    if entry.error is not None:
        return identity | {"error": entry.error}
    median = statistics.median(entry.seconds)
    figures = summed_up(entry.seconds) | {
        "compile_seconds": max(entry.first_seconds - median, 0.0),
        "peak_bytes": entry.worker.call("peak_bytes"),
        "result": entry.result,
    }
    if entry is ours:
        return identity | figures | {"flops": entry.worker.call("work")}
    return identity | figures | {"ratio": median / statistics.median(ours.seconds)}
