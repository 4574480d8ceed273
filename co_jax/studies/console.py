"""What a sweep shows in a terminal or a log: each run's fate, and the time left."""

import dataclasses
import threading
import time

import jax
from tqdm import tqdm

from co_jax import devices
from co_jax.studies.plan import PlannedRun
from co_jax.studies.results import RunResult
from co_jax.studies.running import SweepProgress
from co_jax.terminal import bar_file, is_watched, say
from co_jax.training.console import rough_cpu_hours
from co_jax.training.trainer import Trainer

FIRST_LOG_SECONDS, LOG_SECONDS = 10, 60


@dataclasses.dataclass
class _Underway:
    number: int
    began_at: float
    stage: str = "starting"
    last_step: int = 0
    first_burst: tuple[int, float] | None = None  # which was mostly compilation
    expected: float | None = None  # seconds that its training takes in all


class SweepConsole(SweepProgress):
    """Takes the runs to come to be like those so far. The first is judged by what it has shown.

    Each thread that calls it has one run under way.
    """

    def __init__(self, total: int) -> None:
        super().__init__(total)
        self.finished, self.timed, self.threads = 0, 0, 1
        self.spent = 0.0
        self.underway: dict[int, _Underway] = {}
        self.warned, self.named_devices, self.log_seconds = False, False, FIRST_LOG_SECONDS
        self.logged_at = time.monotonic()
        self.lock = threading.RLock()
        file = bar_file()
        self.bar = tqdm(total=total, bar_format="{bar:20} {desc}", leave=False, file=file)

    @property
    def run(self) -> _Underway:
        return self.underway[threading.get_ident()]

    def spread(self, threads: int) -> None:
        self.threads = threads

    def began(self, task: PlannedRun) -> None:
        with self.lock:
            self.underway.pop(threading.get_ident(), None)  # one that another process took over
            number = self.finished + len(self.underway) + 1
            self.underway[threading.get_ident()] = _Underway(number, time.monotonic())
            say(f"Run {number} of {self.total}: {task.run}{self.time_left()}")

    def prepared(self, trainer: Trainer) -> None:
        self.name_devices()
        for note in trainer.notes:
            say(f"  The first weights: {note}")
        hours = rough_cpu_hours(trainer) * (self.total - self.finished)
        if jax.default_backend() == "cpu" and hours > 2 and not self.warned:
            self.warned = True
            say(
                f"No GPU or TPU was found. On this CPU the sweep may take {hours:,.0f} hours, very "
                "roughly. Scale it down with `data`, `model`, `epochs` and `seeds`."
            )

    def started(self, step: int, last_step: int) -> None:
        self.run.last_step = last_step
        if step:
            say(f"Resuming at batch {step:,} of {last_step:,}.")

    def advanced(self, step: int) -> None:
        run, now = self.run, time.monotonic()
        first, since = run.first_burst = run.first_burst or (step, now)
        if step > first:
            run.expected = (
                now - run.began_at + (run.last_step - step) * (now - since) / (step - first)
            )
        self.show(
            f"batch {step:,} of {run.last_step:,}"
            if self.threads == 1
            else f"{step / run.last_step:.0%}"
        )

    def evaluating(self) -> None:
        self.name_devices()
        self.show("evaluating")

    def name_devices(self) -> None:
        with self.lock:
            if not self.named_devices:
                self.named_devices = True
                at_once = f", {self.threads} runs at a time" * (self.threads > 1)
                say(f"Computing on {devices.describe()}{at_once}.")

    def note(self, message: str) -> None:
        say(message)

    def ended(self, outcome: RunResult) -> None:
        with self.lock:
            self.finished += 1
            run = self.underway.pop(threading.get_ident(), None)
            which = f"Run {run.number}: " if run and self.threads > 1 else ""
            if outcome.state == "failed":
                say(f"  {which}FAILED: {outcome.failure}")
            elif run is None:
                say(f"Another process did {outcome.task.run}.")
            elif outcome.summary:
                self.timed += 1
                self.spent += time.monotonic() - run.began_at
                say(f"  {which}{outcome.verdict}")
            self.logged_at = time.monotonic()

    def time_left(self) -> str:
        runs, now = self.underway.values(), time.monotonic()
        if not self.timed and all(run.expected is None for run in runs):
            return ""
        at_least = [max(run.expected or 0, now - run.began_at) for run in runs]
        each = self.spent / self.timed if self.timed else max(at_least)
        left = [
            max(each, least) - (now - run.began_at)
            for run, least in zip(runs, at_least, strict=True)
        ]
        in_all = each * (self.total - self.finished - len(runs)) + sum(left)
        return f", about {tqdm.format_interval(max([in_all / self.threads, *left]))} left"

    def show(self, stage: str) -> None:
        with self.lock:
            self.run.stage = stage
            text = f"run {self.run.number} of {self.total}, {stage}"
            if self.threads > 1:
                stages = ", ".join(run.stage for run in self.underway.values())
                text = f"{self.finished} of {self.total} runs done; {stages}"
            text += self.time_left()
            self.bar.set_description_str(text, refresh=False)
            self.bar.miniters = 0
            self.bar.update(self.finished - self.bar.n)
            if not is_watched() and time.monotonic() - self.logged_at > self.log_seconds:
                self.log_seconds, self.logged_at = LOG_SECONDS, time.monotonic()
                say(f"  {text}")

    def close(self) -> None:
        self.bar.close()
