"""The one training loop. It names no method."""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import jax
import numpy as np

from co_jax import collapse, devices
from co_jax.config import Config
from co_jax.data import Dataset, load_dataset
from co_jax.errors import require
from co_jax.forks import forked_state
from co_jax.interrupts import stop_requests
from co_jax.monitor import Monitor
from co_jax.optimizers import Clock
from co_jax.program import State
from co_jax.progress import Progress
from co_jax.runs import checkpoints
from co_jax.runs.history import Row, without_nan
from co_jax.runs.run import Run
from co_jax.runs.writer import Writer, check_folder, claim
from co_jax.trainer import Trainer

Outcome = Literal["finished", "stopped_on_collapse", "interrupted"]
BURST_SECONDS = 0.5  # the host looks at the device about this often, not once a step


def train(
    config: Config,
    workdir: str | Path,
    progress: Progress | None = None,
    *,
    dataset: Dataset | None = None,
    parent: Run | None = None,
) -> Outcome:
    """Trains, or goes on from what `workdir` holds. A fork needs its `parent`."""
    path, is_leader = Path(workdir).expanduser(), devices.is_leader()
    progress = progress if progress and is_leader else Progress()
    with devices.fail_together():
        if is_leader:
            check_folder(path)
        dataset = dataset or load_dataset(config.data)
        trainer = Trainer(config, dataset)
    progress.prepared(trainer)
    with contextlib.ExitStack() as stack:
        loop = Loop(trainer, progress)
        with devices.fail_together():
            if is_leader:
                steps = trainer.program.steps_per_epoch
                writer = claim(path, trainer.config, trainer.description, steps)
                loop.resume(stack.enter_context(writer))
        loop.start(parent, dataset)
        return loop.run(stack.enter_context(stop_requests()))


class Loop:
    """Every process runs it in step. Only the leader has a writer, and so the rows."""

    state: State

    def __init__(self, trainer: Trainer, progress: Progress) -> None:
        self.trainer, self.config, self.progress = trainer, trainer.config, progress
        self.steps_per_epoch = trainer.program.steps_per_epoch
        self.monitor = Monitor(trainer)
        self.writer: Writer | None = None
        self.restored: State | None = None
        self.rows: list[Row] = []
        self.step = self.saved_step = 0
        self.saved_at = time.monotonic()
        self.epoch_seconds = 0.0
        self.burst = 1

    def resume(self, writer: Writer) -> None:
        self.writer = writer
        checkpoint, self.rows = writer.resume(self.progress.note)
        if checkpoint:
            self.restored = checkpoints.fill(self.trainer.shapes, checkpoint.arrays)
            self.epoch_seconds = checkpoint.notes["epoch_seconds"]

    def start(self, parent: Run | None, dataset: Dataset) -> None:
        """From the leader's checkpoint, from the parent of a fork, or from the seed."""
        if devices.in_any_process(self.restored is not None):
            blank = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), self.trainer.shapes)
            self.state = devices.replicate(devices.from_leader(self.restored or blank))
            self.restored = None
            self.step = self.saved_step = int(self.state.step)
        elif self.config.fork:
            with devices.fail_together():
                parent = parent or Run.open(self.config.fork.run)
                self.state = forked_state(self.trainer, parent, dataset, self.progress.note)
            self.step, self.saved_step = int(self.state.step), -1
            self.save()
        else:
            self.state = self.trainer.initial_state()

    def run(self, stop: threading.Event) -> Outcome:
        def stopping() -> bool:
            return devices.in_any_process(stop.is_set())

        first_epoch = self.config.fork.epoch if self.config.fork else 0
        (logged,) = devices.largest(self.rows[-1]["epoch"] if self.rows else first_epoch)
        self.progress.started(self.step, self.trainer.program.total_steps)
        for epoch in range(logged + 1, self.config.epochs + 1):
            if devices.in_any_process(self.should_stop_on_collapse()):
                return "stopped_on_collapse"
            end = epoch * self.steps_per_epoch
            while self.step < end and not stopping():
                self.train_burst(end)
            self.save()
            row = self.measure(epoch, stopping) if self.step == end else None
            if row is None:
                return "interrupted"
            self.log(row)
        return "finished"

    def should_stop_on_collapse(self) -> bool:
        config = self.config
        return config.stop_on_collapse and collapse.stays_collapsed(self.rows, config.patience)

    def train_burst(self, end: int) -> None:
        if self.step % self.steps_per_epoch == 0:
            self.epoch_seconds = 0.0
        until = min(self.step + self.burst, end)
        began = time.monotonic()
        self.state = self.trainer.advance(self.state, self.step, until)
        totals = jax.device_get(self.state.totals)
        seconds = time.monotonic() - began
        self.require_finite(totals, "loss")
        self.epoch_seconds += seconds
        affordable = math.ceil(BURST_SECONDS / seconds * (until - self.step))
        is_due = time.monotonic() - self.saved_at > self.config.checkpoint_seconds
        self.burst, is_save_due = devices.largest(min(affordable, 1000), is_due)
        self.step = until
        self.progress.advanced(until)
        if is_save_due:
            self.save()

    def save(self) -> None:
        if self.step == self.saved_step:
            return
        # Copied, as the next step overwrites the device's buffers while the writer works.
        state = jax.tree.map(np.array, jax.device_get(self.state))
        self.require_finite(state.variables, "weights")
        with devices.fail_together():
            if self.writer:
                self.writer.save(self.step, state, {"epoch_seconds": self.epoch_seconds})
        self.saved_step, self.saved_at = self.step, time.monotonic()

    def require_finite(self, tree: object, what: str) -> None:
        require(
            all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)),
            f"The {what} stopped being finite by step {int(self.state.step)}; no checkpoint was "
            "replaced. Try a lower --set=optimizer.learning_rate or penalty weight.",
        )

    def measure(self, epoch: int, stopping: Callable[[], bool]) -> Row | None:
        state, attack, began = self.state, self.config.method.attack, time.monotonic()
        row = self.monitor.accuracies(state.variables, attack, stopping)
        averaged: Row | None = {}
        if state.average is not None:
            averaged = self.monitor.accuracies(state.average, attack, stopping)
        if row is None or averaged is None:
            return None
        row |= {f"averaged_{name}": value for name, value in averaged.items()}
        monitored = time.monotonic()
        row |= self.monitor.geometry(state.variables) if self.config.measure else {}
        clock = Clock(self.step - 1, self.trainer.program.total_steps)
        return {
            "epoch": epoch,
            "step": self.step,
            **self.trainer.epoch_means(state),
            **row,
            "learning_rate": float(self.config.optimizer.rate_at(clock)),
            "training_seconds": self.epoch_seconds,
            "monitor_seconds": monitored - began,
            "measurement_seconds": time.monotonic() - monitored,
        }

    def log(self, row: Row) -> None:
        if self.writer:
            self.rows.append(without_nan(row))
            self.writer.log(self.rows[-1])
            self.progress.measured(self.rows)
