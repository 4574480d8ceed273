"""What a sweep shows in a terminal or a log: each run's fate, and the time left."""

import time

import jax
from tqdm import tqdm

from co_jax import devices
from co_jax._core.terminal import bar_file, is_watched, say
from co_jax.studies.plan import PlannedRun
from co_jax.studies.results import RunResult
from co_jax.studies.running import SweepProgress
from co_jax.training.console import rough_cpu_hours
from co_jax.training.trainer import Trainer

FIRST_LOG_SECONDS, LOG_SECONDS = 10, 60


class SweepConsole(SweepProgress):
    """Takes the runs to come to be like those so far. The first is judged by what it has shown."""

    def __init__(self, total: int) -> None:
        self.total, self.finished, self.timed = total, 0, 0
        self.spent = 0.0
        self.expected: float | None = None  # seconds that this run's training takes in all
        self.first_burst: tuple[int, float] | None = None
        self.warned, self.log_seconds = False, FIRST_LOG_SECONDS
        self.last_step, self.named_devices = 0, False
        self.began_at: float | None = None
        self.logged_at = time.monotonic()
        file = bar_file()
        self.bar = tqdm(total=total, bar_format="{bar:20} {desc}", leave=False, file=file)

    def began(self, task: PlannedRun) -> None:
        self.began_at, self.expected, self.first_burst = time.monotonic(), None, None
        say(f"Run {self.finished + 1} of {self.total}: {task.run}{self.time_left()}")

    def prepared(self, trainer: Trainer) -> None:
        self.name_devices()
        hours = rough_cpu_hours(trainer) * (self.total - self.finished)
        if jax.default_backend() == "cpu" and hours > 2 and not self.warned:
            self.warned = True
            say(
                f"No GPU or TPU was found. On this CPU the sweep may take {hours:,.0f} hours, very "
                "roughly. Scale it down with `data`, `model`, `epochs` and `seeds`."
            )

    def started(self, step: int, last_step: int) -> None:
        self.last_step = last_step
        if step:
            say(f"Resuming at batch {step:,} of {last_step:,}.")

    def advanced(self, step: int) -> None:
        now = time.monotonic()
        self.first_burst = self.first_burst or (step, now)  # which was mostly compilation
        first, since = self.first_burst
        if step > first and self.began_at is not None:
            left = (self.last_step - step) * (now - since) / (step - first)
            self.expected = now - self.began_at + left
        self.show(f"batch {step:,} of {self.last_step:,}")

    def evaluating(self) -> None:
        self.name_devices()
        self.show("evaluating")

    def name_devices(self) -> None:
        if not self.named_devices:
            self.named_devices = True
            devices.announce()

    def note(self, message: str) -> None:
        say(message)

    def ended(self, outcome: RunResult) -> None:
        self.finished += 1
        if outcome.state == "failed":
            say(f"  FAILED: {outcome.error}")
        elif self.began_at is None:
            say(f"Another process did {outcome.task.run}.")
        elif outcome.summary:
            self.timed += 1
            self.spent += time.monotonic() - self.began_at
            say(f"  {outcome.summary['verdict']}")
        self.began_at, self.logged_at = None, time.monotonic()

    def time_left(self) -> str:
        current = time.monotonic() - (self.began_at or time.monotonic())
        if not self.timed and self.expected is None:
            return ""
        at_least = max(self.expected or 0, current)
        each = self.spent / self.timed if self.timed else at_least
        this_run = max(each, at_least)
        seconds = each * (self.total - self.finished - 1) + this_run - current
        return f", about {tqdm.format_interval(seconds)} left"

    def show(self, stage: str) -> None:
        text = f"run {self.finished + 1} of {self.total}, {stage}{self.time_left()}"
        self.bar.set_description_str(text, refresh=False)
        self.bar.miniters = 0
        self.bar.update(self.finished - self.bar.n)
        if not is_watched() and time.monotonic() - self.logged_at > self.log_seconds:
            self.log_seconds = LOG_SECONDS
            self.logged_at = time.monotonic()
            say(f"  {text}")

    def close(self) -> None:
        self.bar.close()
