"""The records of a run folder. They are plain mappings, as their JSON is."""

from typing import Any, Literal, TypedDict

from co_jax.collapse import Outcome
from co_jax.guard.log import GuardSummary

Tree = dict[str, Any]  # a dataclass's `type` and fields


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


class SavedFork(TypedDict):
    run: str
    epoch: int
    weights_sha256: str | None
    accuracy: float | None


class SavedConfig(TypedDict):
    """`co_jax.options.Config`, as JSON."""

    recipe: str
    method_name: str
    method: Tree
    model_name: str
    model: Tree
    weights: Tree | None
    data: str
    image_size: int | None
    stream: bool | None
    epsilon: float
    norm: Literal["linf", "l2"]
    epochs: int
    batch_size: int
    seed: int
    optimizer: Tree
    augmentation: Tree
    standardize: bool
    epsilon_warmup: float
    guard: Tree | None
    awp: float
    awp_start: float
    label_smoothing: float
    average_decay: float | None
    validation: int
    monitor_examples: int | None
    measure: bool
    audit: bool
    evaluation_step: float
    precision: str
    search_precision: str
    deterministic: bool
    checkpoint_every: int
    checkpoint_seconds: float
    stop_on_collapse: bool
    patience: int
    fork: SavedFork | None
