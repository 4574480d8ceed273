"""What the parent and the PyTorch side tell each other, in plain values that need no JAX."""

import resource
import sys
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

    @property
    def environment(self) -> dict[str, str]:
        """What must be set before its process starts."""
        repeatable = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"} if self.deterministic else {}
        return repeatable | (KEEP_FREED_MEMORY if self.keeps_freed_memory else {})


def gpu_rivals(deterministic: bool) -> list[Rival]:
    return [
        Rival("PyTorch, eager", "cuda", False, deterministic),
        Rival("PyTorch, compiled with CUDA graphs", "cuda", True, deterministic),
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
    adam: bool = False  # with `momentum` as its β₁; otherwise SGD
    clip_start: bool = True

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
