"""Each method's step beside FGSM's, and beside what its passes predict. For a worker."""

import time
from typing import Any

import jax

from co_jax import devices
from co_jax.data import Dataset
from co_jax.guard.passes import method_passes
from co_jax.options.config import Config
from co_jax.training.trainer import Trainer

LEAST_SECONDS = 0.15  # of FGSM's in a turn
_kept: dict[str, "_Timed"] = {}


def configure() -> None:
    devices.configure()


class _Timed:
    def __init__(self, config: Config, dataset: Dataset) -> None:
        self.trainer = Trainer(config, dataset)
        self.passes = method_passes(self.trainer.program, self.trainer.shapes)
        self.state, self.step = self.trainer.initial_state(), 0
        self.seconds(2)

    def seconds(self, steps: int) -> float:
        began, first, self.step = time.perf_counter(), self.step, self.step + steps
        self.state = jax.block_until_ready(self.trainer.advance(self.state, first, self.step))
        return (time.perf_counter() - began) / steps


def cost(config: Config, fgsm: Config, dataset: Dataset, rounds: int) -> dict[str, Any]:
    """The two take turns, and each one's fastest counts."""
    base = _kept.get("fgsm") or _kept.setdefault("fgsm", _Timed(fgsm, dataset))
    own, steps = _Timed(config, dataset), max(round(LEAST_SECONDS / base.seconds(1)), 1)
    turns = [(own.seconds(steps), base.seconds(steps)) for _ in range(rounds)]
    seconds, usual = map(min, zip(*turns, strict=True))
    excess = seconds / usual / (own.passes / base.passes)
    return {
        "seconds": seconds,
        "times_fgsm": seconds / usual,
        "passes": own.passes,
        "excess": excess,
    }
