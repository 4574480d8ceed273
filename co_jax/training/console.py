"""What training shows in a terminal."""

import math
import sys
from collections.abc import Mapping, Sequence

import jax
from tqdm import tqdm

from co_jax import collapse, devices
from co_jax.guard.log import Event, describe_event
from co_jax.guard.rule import Alarm
from co_jax.host import usable_cores
from co_jax.models.resnets import LARGE_SIDE
from co_jax.progress import Progress
from co_jax.runs.history import Row
from co_jax.terminal import bar_file, is_watched, say
from co_jax.training.trainer import Trainer

FLOPS_PER_CORE_HOUR = 7e10 * 3600  # a coarse guide, enough to tell minutes from hours
COLUMNS = {
    "clean_accuracy": "clean",
    "fgsm_accuracy": "FGSM",
    "pgd_accuracy": "PGD-10",
    "strong_attack_accuracy": "robust",
    "averaged_strong_attack_accuracy": "averaged robust",
}


def rough_cpu_hours(trainer: Trainer) -> float:
    flops = trainer.costs[0].least * trainer.program.total_steps
    return flops / FLOPS_PER_CORE_HOUR / min(usable_cores(), 16)


def epoch_line(row: Row) -> str:
    accuracies = "  ".join(
        f"{label} {row[key]:6.1%}" for key, label in COLUMNS.items() if key in row
    )
    line = f"epoch {row['epoch']:3}  {accuracies}"
    if row.get("grip") is not None:
        line += f"  grip {row['grip']:.2f}"
    if row.get("train_loss") is not None and row.get("train_accuracy") is not None:
        line += f"  | train loss {row['train_loss']:.3f}  accuracy {row['train_accuracy']:6.1%}"
    if row.get("guard_cost") is not None:
        line += f"  | guard's cost {row['guard_cost']:.2f}"
    return line


class Bar(Progress):
    """A bar with the time left. A log file gets it as a plain line, once a minute."""

    bar: tqdm | None = None
    logged_minutes = -1

    def started(self, step: int, last_step: int) -> None:
        file = bar_file()
        self.bar = tqdm(
            initial=step, total=last_step, unit="batch", smoothing=0, leave=False, file=file
        )

    def advanced(self, step: int) -> None:
        assert self.bar is not None
        self.bar.update(step - self.bar.n)
        minutes = self.bar.format_dict["elapsed"] // 60
        if not is_watched() and minutes > self.logged_minutes:
            self.logged_minutes = minutes
            say(str(self.bar))

    def note(self, message: str) -> None:
        say(message)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


class TrainingConsole(Bar):
    steps_per_epoch = 1
    detector: collapse.Detector | None = None

    def __init__(self) -> None:
        self.alarm = Alarm()

    def prepared(self, trainer: Trainer) -> None:
        config = trainer.config
        self.steps_per_epoch = trainer.program.steps_per_epoch
        method = config.method_name + ", guarded," * bool(config.guard)
        source = "validation" if config.validation else "TEST"
        say(
            f"{method} with {config.model_name} on {devices.describe()}: "
            f"{config.epochs} epochs of {self.steps_per_epoch} batches, "
            f"monitored on {len(trainer.monitored.labels)} {source} images."
        )
        shape = trainer.program.image_shape
        for note in trainer.notes:
            say(f"{config.weights and config.weights.file}: {note}")
        if trainer.stream:
            say(f"The training images stream from the host, at {shape[0]}×{shape[1]}.")
        if extra := trainer.extra:
            copies = len(extra.images.left_out)
            say(
                f"{extra.count} of each {config.batch_size} images are drawn from "
                f"{extra.images.count:,} extra ones."
                + f" {copies:,} more are left out, as they are validation images."
                * bool(copies)
            )
        if getattr(config.model, "stem", None) == "small" and min(shape[:2]) >= LARGE_SIDE:
            say("On images this large, `overrides=['model.stem=large']` is far cheaper.")
        if jax.default_backend() == "cpu" and (hours := rough_cpu_hours(trainer)) > 0.5:
            say(
                f"No GPU or TPU was found. On this CPU the run may take hours (very roughly "
                f"{hours:.0f}). For a short run, use `recipe=demo`."
            )

    def started(self, step: int, last_step: int) -> None:
        if step == last_step:
            say("All its batches are trained already.")
        elif step:
            epoch, batch = divmod(step, self.steps_per_epoch)
            say(f"Resuming after {epoch} epochs and {batch} batches.")
        super().started(step, last_step)

    def audited(self, grips: Mapping[int, float]) -> None:
        for step, grip in grips.items():
            if self.alarm.is_raised_by(grip):
                say(
                    f"{self.at(step)} the training attack is losing its grip, which was "
                    f"{self.alarm.mean:.2f} over two audits. If that lasts, try `guard=True`."
                )

    def guarded(self, events: Sequence[Event]) -> None:
        for event in events:
            if event["action"] != "stepped_out":
                say(f"{self.at(event['step'])} the guard {describe_event(event)}.")

    def at(self, step: int) -> str:
        return f"At step {step}, in epoch {math.ceil(step / self.steps_per_epoch)},"

    def measured(self, rows: Sequence[Row]) -> None:
        tqdm.write(epoch_line(rows[-1]), file=sys.stdout)
        sys.stdout.flush()
        self.detector = self.detector or collapse.Detector(rows[:-1])
        before = self.detector.episodes[-1:]
        self.detector.add(rows[-1])
        if self.detector.episodes[-1:] != before:
            say(self.detector.verdict())
