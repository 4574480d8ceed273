"""What the parent and the PyTorch side tell each other, in plain values that need no JAX."""

import resource
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# What `keep_freed_memory` sets for our side.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**62)}


@dataclass(frozen=True)
class Rival:
    name: str
    device: str = "cpu"
    compiled: bool = False  # by torch.compile, and on a GPU replayed as CUDA graphs
    deterministic: bool | None = None  # None where there is no such choice
    keeps_freed_memory: bool = False
    bfloat16: bool = False  # under autocast, in training and its monitor

    @property
    def environment(self) -> dict[str, str]:
        """What must be set before its process starts."""
        repeatable = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"} if self.deterministic else {}
        return repeatable | (KEEP_FREED_MEMORY if self.keeps_freed_memory else {})


def gpu_rivals(deterministic: bool) -> list[Rival]:
    return [
        Rival("PyTorch, eager", "cuda", False, deterministic, bfloat16=True),
        Rival("PyTorch, compiled with CUDA graphs", "cuda", True, deterministic, bfloat16=True),
    ]


@dataclass(frozen=True)
class StepJob:
    batch_size: int
    padding: int
    flip: bool
    epsilon: float
    random_start: bool
    attack_steps: int
    step: float  # a multiple of ε
    project: bool
    alignment_weight: float  # GradAlign's λ, or 0
    learning_rate: float
    momentum: float
    weight_decay: float
    optimizer: str = "sgd"  # or adam, with `momentum` as its β₁; or muon
    adam_rate: float = 0.0  # under Muon, for the parameters that it leaves
    adam_betas: tuple[float, float] = (0.9, 0.95)
    newton_schulz_steps: int = 4
    clip_start: bool = True
    label_smoothing: float = 0.0

    @property
    def passes(self) -> int:
        """In forward passes. A gradient to the input costs one more, and so does one to weights.

        GradAlign makes two passes for its gradient, and takes both gradients of each.
        """
        return 2 * self.attack_steps + 3 + (6 if self.alignment_weight else 0)


@dataclass(frozen=True)
class TrainingJob:
    data: str  # an .npz
    workdir: str
    model: str
    model_settings: dict[str, Any]
    standardize: bool
    validation: int
    epochs: int
    rate_at: tuple[float, ...]  # fractions of the run, with straight lines between them
    rate_factors: tuple[float, ...]
    step: StepJob
    epsilon_warmup: float
    average_decay: float | None
    monitored: int  # of the held-out images; with 0 there is no monitor
    strong_sample: int  # of PGD-10's survivors, which are attacked for `strong_steps` more
    strong_steps: int
    most_batches: int | None = None  # it stops early, after so many that follow the warm-up
    most_seconds: float | None = None


@dataclass(frozen=True)
class Pace:
    """How far a training got, and how fast it went once it was warm."""

    batches: int
    batch_seconds: float
    monitored_epochs: int
    monitor_seconds: float  # an epoch's, or 0 if none ended

    def seconds_until(self, epochs: int, batches_per_epoch: int) -> float:
        """What the rest of a longer training would take. Starting and compiling are done."""
        batches, monitors = (
            epochs * batches_per_epoch - self.batches,
            epochs - self.monitored_epochs,
        )
        return batches * self.batch_seconds + monitors * self.monitor_seconds


def warm_mean(seconds: Sequence[float]) -> float:
    """Without the first, which tunes kernels and grows the heap, unless it is alone."""
    return statistics.fmean(seconds[1:] or seconds or [0])


@dataclass(frozen=True)
class PgdJob:
    data: str  # an .npz
    exported: str  # the model's folder
    examples: int
    epsilon: float
    step: float  # a multiple of ε


def peak_resident_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's ru_maxrss starts from the parent's peak.
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
