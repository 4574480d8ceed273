"""The records of a run folder. They are plain mappings, as their JSON is."""

from typing import Any, Literal, TypedDict

from co_jax.collapse import Outcome
from co_jax.guard.log import GuardSummary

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
    peak_memory_bytes: int | None
    guard: GuardSummary | None
