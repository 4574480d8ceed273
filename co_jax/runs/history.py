"""The rows of metrics.jsonl, and what follows from them."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypedDict, cast

from co_jax import collapse
from co_jax.collapse import Outcome
from co_jax.errors import UserError, require
from co_jax.guard.log import GuardLog, GuardSummary, describe_guard, is_event
from co_jax.metrics import STRONG, is_measured

SavedConfig = dict[str, Any]  # a `Config` as JSON: each dataclass in it is its `type` and fields


class SavedEpisode(TypedDict):
    onset_epoch: int
    collapse_epoch: int
    recovery_epoch: int | None


class Summary(TypedDict):
    status: Literal["unfinished", "finished", "stopped_on_collapse", "stopped_by_guard"]
    epoch: int | None
    best_epoch: int | None
    best_weights: str | None  # raw or averaged
    selected_on: Literal["validation", "test"]
    outcome: Outcome | None
    collapse_epoch: int | None
    episodes: list[SavedEpisode]
    verdict: str
    weights_sha256: str | None
    training_seconds: float
    training_flops: int | None  # None if an older version trained any epoch
    peak_memory_bytes: int | None
    guard: GuardSummary | None


Row = dict[str, Any]
RESCUE = " To rescue it, train with --fork=RUN:onset --guard"
PREFIXES = {"raw": "", "averaged": "averaged_"}  # of the accuracies, by the kind of weights


def without_nan(row: Mapping[str, Any]) -> Row:
    """JSON has no NaN: what is undefined is null."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in row.items()
    }


def to_line(row: Mapping[str, Any]) -> str:
    return json.dumps(without_nan(row)) + "\n"


def read_rows(path: Path) -> list[Row]:
    """A last line that is cut short is still being written, or was torn by a kill."""
    lines, rows = (path.read_bytes() if path.exists() else b"").split(b"\n"), []
    for number, line in enumerate(lines, 1):
        try:
            rows += [_checked(json.loads(line))] if line.strip() else []
        except UserError as error:
            raise UserError(f"Line {number} of {path} {error}. Restore it from a copy.") from None
        except ValueError:
            is_last = number == len(lines)
            require(is_last, f"Line {number} of {path} is not JSON. Restore it from a copy.")
    return rows


def _checked(row: Any) -> Row:
    require(isinstance(row, dict), "is not a row of metrics")
    for name, kind in {"epoch": int, "step": int, "weights_sha256": str}.items():
        require(isinstance(row.get(name), kind), f"has no proper {name!r}")
    for name, value in row.items():
        is_text = name in ("weights_sha256", "search_precision")
        if name == "guard_events":
            require(
                isinstance(value, list) and all(map(is_event, value)), f"has no proper {name!r}"
            )
        else:
            require(is_text or isinstance(value, int | float | None), f"has no number for {name!r}")
    return row


class History:
    """Takes rows one at a time, each at the same cost however many came before."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        """Rows without `monitored_images` and `chance` must have been through `with_sample`."""
        self.rows: list[Row] = []
        self.detector = collapse.Detector()
        self.guard = GuardLog()
        self._best: tuple[float, int, str] | None = None
        self._training_seconds = 0.0
        self._training_flops: int | None = 0
        self.stopped_after: int | None = None  # an epoch at which it was stopped for good
        for row in rows:
            self.add(row)

    def add(self, row: Row) -> None:
        self.rows.append(row)
        self.detector.add(row)
        self.guard.add(row)
        self._training_seconds += row.get("training_seconds", 0.0)
        flops, before = row.get("training_flops"), self._training_flops
        self._training_flops = None if flops is None or before is None else before + flops
        # Only like compares with like, so a run that began without the strong attack goes on so.
        name = STRONG if STRONG in self.rows[0] else "pgd_accuracy"
        for kind, prefix in PREFIXES.items():
            if (score := row.get(prefix + name)) is not None and is_measured(score):
                scored = score, row["epoch"], kind
                self._best = max(self._best or scored, scored)

    @property
    def best(self) -> tuple[int | None, str | None]:
        """The epoch and kind of weights with the highest robust accuracy; the latest of equals."""
        return self._best[1:] if self._best else (None, None)

    def is_stopped(self, settings: Mapping[str, Any]) -> bool:
        if settings["guard"]:  # it mends what `stop_on_collapse` would stop for
            return self.guard.gave_up
        was_stopped = any(row["epoch"] == self.stopped_after for row in self.rows[-1:])
        return settings["stop_on_collapse"] and (
            was_stopped or self.detector.is_lost(settings["patience"])
        )

    def verdict(self, settings: Mapping[str, Any]) -> str:
        """The detector's, and then what the guard did, or how one would rescue the run."""
        if settings["guard"]:
            return f"{self.detector.verdict()} {describe_guard(self.guard.summary())}"
        return self.detector.verdict() + RESCUE * (self.detector.outcome == "collapsed")

    def summary(self, settings: Mapping[str, Any]) -> Summary:
        last = self.rows[-1] if self.rows else {}
        status: Any = "stopped_on_collapse" if self.is_stopped(settings) else "unfinished"
        status = "finished" if last.get("epoch") == settings["epochs"] else status
        return {
            "status": "stopped_by_guard" if self.guard.gave_up else status,
            "epoch": last.get("epoch"),
            "best_epoch": self.best[0],
            "best_weights": self.best[1],
            "selected_on": "validation" if settings["validation"] else "test",
            "outcome": self.detector.outcome,
            "collapse_epoch": self.detector.collapse_epoch,
            "episodes": [cast(SavedEpisode, vars(episode)) for episode in self.detector.episodes],
            "verdict": self.verdict(settings),
            "weights_sha256": last.get("weights_sha256"),
            "training_seconds": self._training_seconds,
            "training_flops": self._training_flops,
            "peak_memory_bytes": last.get("peak_memory_bytes"),
            "guard": self.guard.summary() if settings["guard"] else None,
        }

    def epochs_to_keep(self) -> set[int]:
        """The latest, the best, and those around a collapse. One that leaves never comes back."""
        latest = {row["epoch"] for row in self.rows[-1:]}
        return latest | ({self._best[1]} if self._best else set()) | self.detector.epochs_to_keep()
