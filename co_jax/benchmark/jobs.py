"""What the parent tells the PyTorch side, in plain values that need no JAX to read."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Rival:
    name: str
    device: str = "cpu"
    compiled: bool = False
    deterministic: bool | None = None  # None where there is no such choice
    keeps_freed_memory: bool = False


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

    @property
    def passes(self) -> int:
        """In forward passes. A gradient to the input costs one more, and so does one to weights.

        GradAlign makes two passes for its gradient, and takes both gradients of each.
        """
        return 2 * self.attack_steps + 3 + (6 if self.alignment_weight else 0)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
