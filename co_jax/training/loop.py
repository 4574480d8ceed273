"""The one training loop. It names no method."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import jax
import numpy as np

from co_jax import devices, hardware, settings
from co_jax.data import Dataset
from co_jax.errors import require
from co_jax.evaluation.inputs import check_steps
from co_jax.metrics import SINCE_FORMAT_5
from co_jax.options import resolve
from co_jax.options.config import Config
from co_jax.options.user_code import find_measurement
from co_jax.progress import Progress
from co_jax.runs import checkpoints
from co_jax.runs.history import Row, without_nan
from co_jax.runs.locking import changed_environment, claim, take_over
from co_jax.runs.recovery import recover
from co_jax.runs.run import Run, accepts
from co_jax.runs.uploads import Uploader, uploading
from co_jax.runs.writer import HostState, Writer
from co_jax.signals import stop_requests
from co_jax.storage.files import local_path
from co_jax.training.forks import forked_state
from co_jax.training.monitor import Monitor
from co_jax.training.pipeline import Pipeline
from co_jax.training.resuming import as_begun
from co_jax.training.step import TrainingState
from co_jax.training.tracking import OnEpoch, Tracker
from co_jax.training.trainer import StepLog, Trainer
from co_jax.types import Measurement, PyTree

Ending = Literal["finished", "stopped_on_collapse", "stopped_by_guard", "interrupted"]
Fetched = tuple[
    TrainingState, str | None
]  # on the host, with its weights' digest if they are finite
BURST_SECONDS = 0.5  # the host looks at the device about this often, not once a step


def train(
    config: Config,
    workdir: str | Path,
    progress: Progress | None = None,
    *,
    dataset: Dataset | None = None,
    parent: Run | None = None,
    measurements: Sequence[str | Measurement] = (),
    edited_code: str | None = None,
    on_epoch: OnEpoch | None = None,
) -> Ending:
    """Trains, or goes on from what `workdir` holds. `co_jax.train` is the simpler way.

    Args:
        config: From `co_jax.options.make_config`.
        workdir: The run's folder, or its address in a bucket.
        progress: Is told how far the run is. Without one, nothing is shown.
        dataset: The data, if it is loaded already.
        parent: Of a fork, if it needs the user's own code.
        measurements: The user's own, to log after every epoch.
        edited_code: `"accept"` resumes a run although the user's code has changed.
        on_epoch: Is called once with each epoch's row.

    Returns:
        `finished`, `stopped_on_collapse`, `stopped_by_guard`, or after Ctrl-C or SIGTERM,
        `interrupted`.
    """
    path, is_leader = local_path(workdir), devices.is_leader()
    accept_edits = accepts(edited_code)
    require(on_epoch is None or callable(on_epoch), "`on_epoch` is a function of an epoch's row.")
    check_steps(config.method, config.evaluation_step, config.epsilon)
    config, code = resolve.truly_named(config), resolve.own_code(config)
    progress = progress if progress and is_leader else Progress()
    config, dataset = as_begun(config, dataset, path, parent)
    with devices.fail_together():
        trainer = Trainer(config, dataset)
        monitor = Monitor(trainer, measurements=list(map(find_measurement, measurements)))
    progress.prepared(trainer)
    with contextlib.ExitStack() as stack:
        fetcher = stack.enter_context(ThreadPoolExecutor(max_workers=1))
        loop = Loop(monitor, progress, stack.enter_context(Pipeline()), fetcher)
        with devices.fail_together():
            if is_leader:
                plain, steps = settings.to_plain(trainer.config), trainer.program.steps_per_epoch
                run = Run(path, plain, trainer.description, steps, code, trainer.traces)
                uploader = stack.enter_context(uploading(path, progress.note))
                stack.enter_context(claim(run, accept_edits))
                stack.enter_context(loop.resume(run, uploader))
                loop.tracker = Tracker(on_epoch, path) if on_epoch else None
                loop.track()
        loop.start(parent, dataset)
        # Signals stay requests until the writer has finished.
        with stop_requests() as stop, stack.pop_all() as writing:
            ending = loop.run(stop)
            with devices.fail_together():  # at its exit, JAX would wait for the leader only 300 s
                writing.close()
            return ending


def is_finite(tree: PyTree) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def require_finite(condition: object, what: str, step: int) -> None:
    require(
        condition,
        f"The {what} stopped being finite by step {step}; no checkpoint was replaced. "
        "Try a lower `overrides=['optimizer.learning_rate']` or penalty weight.",
    )


def fetch(state: TrainingState) -> Fetched:
    state = jax.device_get(state)
    return state, checkpoints.digest(state.variables) if is_finite(state.variables) else None


class Loop:
    """Every process runs it in step. Only the leader has a writer, and so the rows.

    On an accelerator it stays a burst of batches ahead of what it has read. So `state` and `step`
    are what has been queued, and the `read_` methods are called later, with what has been done.
    """

    state: TrainingState

    def __init__(
        self, monitor: Monitor, progress: Progress, pipeline: Pipeline, fetcher: Executor
    ) -> None:
        trainer = monitor.trainer
        self.trainer, self.config, self.progress = trainer, trainer.config, progress
        self.pipeline, self.fetcher = pipeline, fetcher
        self.steps_per_epoch = trainer.program.steps_per_epoch
        self.monitor = monitor
        # A CPU gains nothing from running ahead, and would be slower to answer a signal.
        self.runs_ahead = hardware.is_accelerator()
        self.writer: Writer | None = None
        self.tracker: Tracker | None = None
        self.restored: TrainingState | None = None
        self.step = self.saved_step = self.logged_epoch = 0
        self.saved_at = time.monotonic()
        self.epoch_seconds, self.peak_memory = 0.0, 0
        self.burst, self.is_save_due = 1, False

    def resume(self, run: Run, uploader: Uploader | None) -> Writer:
        recovered = recover(run, self.progress.note)
        if changes := changed_environment(run):
            self.progress.note(
                f"The run began on other devices or versions ({'; '.join(changes)}), "
                "so it will not repeat an unbroken run bit for bit."
            )
        if checkpoint := recovered.checkpoint:
            self.restored = self.trainer.restore(checkpoint)
            self.epoch_seconds = checkpoint.notes["epoch_seconds"]
        take_over(run, self.progress.note)
        self.logged_epoch = run.first_epoch + len(recovered.rows)
        self.writer = Writer(run, recovered, uploader)
        return self.writer

    def start(self, parent: Run | None, dataset: Dataset) -> None:
        """From the leader's checkpoint, from the parent of a fork, or from the seed."""
        self.logged_epoch, is_restored = devices.largest(self.logged_epoch, bool(self.restored))
        if self.logged_epoch < self.config.epochs and not self.is_stopped():
            programs = self.trainer.lowered(with_init=not is_restored), self.monitor.lowered()
            steps = devices.compile_side_by_side(*programs)[: 1 + bool(self.config.guard)]
            self.peak_memory = max(map(devices.planned_bytes, steps))
        if is_restored:
            blank = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), self.trainer.shapes)
            self.state = devices.replicate(devices.from_leader(self.restored or blank))
            self.restored = None
            self.step = self.saved_step = int(self.state.step)
        elif self.config.fork:
            with devices.fail_together():
                parent = parent or Run.open(self.config.fork.run)
                self.state = forked_state(self.trainer, parent, dataset, self.progress.note)
            self.step = int(self.state.step)
            self.save(self.step, self.copy_out()[1])
        else:
            with devices.fail_together():
                self.state = self.trainer.initial_state()
            if self.config.weights:  # so that the run needs that file no more
                self.save(0, self.copy_out()[1])
        self.saved_at = time.monotonic()

    def run(self, stop: threading.Event) -> Ending:
        def stopping() -> bool:
            return devices.in_any_process(stop.is_set())

        self.progress.started(self.step, self.trainer.program.total_steps)
        for epoch in range(self.logged_epoch + 1, self.config.epochs + 1):
            end = epoch * self.steps_per_epoch
            while not self.is_stopped() and self.step < end and not stopping():
                self.queue_burst(end)
                self.pipeline.read(leave=self.runs_ahead)
            if self.is_stopped():  # what was queued beyond that epoch is dropped
                return self.stop_reason()
            if self.step < end or not self.queue_epoch_end(epoch, stopping):
                self.pipeline.read()
                if self.step != self.saved_step:
                    self.save(self.step, self.copy_out()[1])
                return "interrupted"
        self.pipeline.read()
        return self.stop_reason() if self.config.guard and self.is_stopped() else "finished"

    def stop_reason(self) -> Ending:
        return "stopped_by_guard" if self.config.guard else "stopped_on_collapse"

    def is_stopped(self) -> bool:
        if not (self.config.stop_on_collapse or self.config.guard):
            return False
        writer = self.writer
        return devices.in_any_process(
            bool(writer and writer.history.is_stopped(writer.run.settings))
        )

    def queue_burst(self, end: int) -> None:
        first, until = self.step, min(self.step + self.burst, end)

        def queue() -> StepLog:
            self.state, self.step = self.trainer.advance(self.state, first, until), until
            return self.trainer.step_log(self.state)

        def read(step_log: StepLog, seconds: float) -> None:
            self.read_burst(first, until, step_log, seconds)
            if saves:
                self.save(until, fetched)

        self.pipeline.add(queue, read)
        saves = self.is_save_due and until < end
        fetched = self.copy_out()[1] if saves else None

    def read_burst(self, first: int, until: int, step_log: StepLog, seconds: float) -> None:
        known = [total for name, total in step_log.totals.items() if name not in SINCE_FORMAT_5]
        require_finite(is_finite(known), "loss", until)
        self.epoch_seconds = seconds + (self.epoch_seconds if first % self.steps_per_epoch else 0)
        affordable = min(math.ceil(BURST_SECONDS / seconds * (until - first)), 1000)
        is_due = time.monotonic() - self.saved_at > self.config.checkpoint_seconds
        with devices.fail_together():
            if self.writer:
                self.writer.check()
        self.burst, is_due_anywhere = devices.largest(affordable, is_due)
        self.is_save_due = bool(is_due_anywhere)
        self.progress.advanced(until)
        if self.config.guard:
            self.progress.guarded(self.trainer.statistics(step_log, first, until)["guard_events"])
        else:
            self.progress.audited(self.trainer.grips(step_log, first, until))

    def queue_epoch_end(self, epoch: int, stopping: Callable[[], bool]) -> bool:
        """Measures, logs and saves the epoch. False if a signal came first."""
        state, fetched = self.copy_out()
        row: Row = {"epoch": epoch, "step": self.step}
        if (fork := self.config.fork) and epoch == fork.epoch + 1 and fork.accuracy is not None:
            row["accuracy_at_fork"] = fork.accuracy

        def cancelled() -> bool:
            if self.runs_ahead:
                return False
            self.pipeline.read()
            return stopping()

        def read_means(results: tuple[StepLog, float], _: float) -> None:
            step_log, row["learning_rate"], end = results[0], float(results[1]), row["step"]
            row.update(self.trainer.statistics(step_log, end - self.steps_per_epoch, end))
            row["training_flops"] = self.trainer.flops(step_log, row)
            row["training_seconds"] = self.epoch_seconds
            row["peak_memory_bytes"] = self.peak_memory or None

        def log(measured: Row) -> None:
            self.save(row["step"], fetched, without_nan(row | measured))
            if self.writer:
                self.progress.measured(self.writer.history.rows)

        self.pipeline.add(
            lambda: (self.trainer.step_log(state), self.trainer.rate(state.step)), read_means
        )
        is_queued = self.monitor.queue(self.pipeline, state, log, cancelled)
        if not self.runs_ahead:
            self.pipeline.read()
        return is_queued

    def copy_out(self) -> tuple[TrainingState, Future[Fetched] | None]:
        """A copy that later steps cannot overwrite, which a thread brings to the leader's host."""
        state = self.trainer.copy(self.state)
        self.saved_at, self.is_save_due = time.monotonic(), False
        return state, self.fetcher.submit(fetch, state) if self.writer else None

    def save(self, step: int, fetched: Future[Fetched] | None, row: Row | None = None) -> None:
        with devices.fail_together():
            if self.writer and fetched:
                state, weights_sha256 = fetched.result()
                require_finite(weights_sha256, "weights", step)
                assert weights_sha256
                self.writer.save(HostState(step, state, weights_sha256, self.epoch_seconds), row)
                self.track()
        self.saved_step = step

    def track(self) -> None:
        if self.tracker and self.writer:
            self.tracker(self.writer.history.rows)
