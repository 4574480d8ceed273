"""Where the time and memory of the real training loop go. It all runs in workers."""

import dataclasses
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from co_jax import devices
from co_jax.data import Dataset
from co_jax.learner import Learner
from co_jax.options.config import Config
from co_jax.progress import Progress
from co_jax.runs.history import Row
from co_jax.runs.locking import claim
from co_jax.runs.recovery import recover
from co_jax.runs.run import Run
from co_jax.runs.writer import HostState, Writer
from co_jax.settings import to_plain
from co_jax.training.loop import fetch, train
from co_jax.training.trainer import Trainer
from co_jax.types import Array, Batch, PyTree, Scalar, Statistics, Task
from experiments.benchmark.jobs import peak_resident_bytes

WARM_EPOCHS = 2  # the first compiles; the second may wait for Orbax's import


def configure() -> None:
    devices.configure()


class Stopwatch(Progress):
    """Keeps the rows after the warm-up, each with the wall time since the row before."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.last = time.monotonic()

    def prepared(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def measured(self, rows: Sequence[Row]) -> None:
        before, self.last = self.last, time.monotonic()
        if len(rows) > WARM_EPOCHS:
            self.rows.append(rows[-1] | {"epoch_seconds": self.last - before})

    def mean(self, part: str) -> float:
        return statistics.mean(row[f"{part}_seconds"] for row in self.rows)


@dataclasses.dataclass(frozen=True)
class OnlyLook:
    """A method that reads its batch and learns nothing, which leaves the cost of the data."""

    attack: None = None

    def init(self, task: Task) -> None:
        return None

    def step(
        self, key: Array, learner: Learner, state: PyTree, batch: Batch, epsilon: Scalar
    ) -> tuple[Learner, PyTree, Statistics]:
        return learner, state, {"sum": jnp.sum(batch.images) + jnp.sum(batch.labels)}


def data_seconds(config: Config, dataset: Dataset) -> float:
    """An epoch's shuffle, gathers, augmentation and dispatch, with no model to hide behind."""
    trainer = Trainer(dataclasses.replace(config, method=OnlyLook()), dataset)
    steps = trainer.program.steps_per_epoch
    state = jax.block_until_ready(trainer.advance(trainer.initial_state(), 0, steps))
    began = time.monotonic()
    jax.block_until_ready(trainer.advance(state, steps, 2 * steps))
    return time.monotonic() - began


def writing_seconds(trainer: Trainer, rows: Sequence[Row], folder: Path) -> float:
    """An epoch's checkpoint and logs, which the loop leaves to a thread, here waited for."""
    state, steps = jax.block_until_ready(trainer.initial_state()), trainer.program.steps_per_epoch
    run = Run(folder, to_plain(trainer.config), trainer.description, steps, {})
    with claim(run):
        empty, began = recover(run, Progress().note), time.monotonic()
        for row in rows:
            with Writer(run, empty) as writer:
                on_host, weights_sha256 = fetch(trainer.copy(state))
                writer.save(HostState(row["step"], on_host, weights_sha256 or "", 0.0), row)
        return (time.monotonic() - began) / len(rows)


def overheads(config: Config, dataset: Dataset, folder: Path) -> dict[str, Any]:
    """The parts of a mean epoch. `data` lies within `training`, and `writing` overlaps the rest."""
    watch = Stopwatch()
    train(config, folder / "run", watch, dataset=dataset)
    epoch = watch.mean("epoch")
    seconds = {part: watch.mean(part) for part in ("training", "monitor", "measurement")}
    seconds["bookkeeping"] = epoch - sum(seconds.values())
    seconds["data"] = data_seconds(config, dataset)
    seconds["writing"] = writing_seconds(watch.trainer, watch.rows, folder / "written")
    seconds["overhead"] = seconds["bookkeeping"] + seconds["data"] + seconds["writing"]
    return {
        "epochs_timed": len(watch.rows),
        "epoch_seconds": epoch,
        "seconds": seconds,
        "shares": {part: each / epoch for part, each in seconds.items()},
    }


def scaling_point(config: Config, dataset: Dataset, folder: Path) -> dict[str, Any]:
    """One run. It needs a fresh process, as a peak of memory never falls."""
    watch = Stopwatch()
    train(config, folder, watch, dataset=dataset)
    program = watch.trainer.program
    placed = watch.trainer.data.images.pixels.nbytes
    loaded = dataset.train_images.nbytes + dataset.test_images.nbytes
    on_device = jax.local_devices()[0].memory_stats()
    trained = program.steps_per_epoch * program.config.batch_size
    return {
        "epochs": config.epochs,
        "images": program.train_examples,
        "seconds_per_image": watch.mean("training") / trained,
        "other_seconds_per_epoch": watch.mean("epoch") - watch.mean("training"),
        "host_bytes_beyond_data": peak_resident_bytes() - loaded - (0 if on_device else placed),
        "device_bytes_beyond_data": on_device["peak_bytes_in_use"] - placed if on_device else None,
    }
