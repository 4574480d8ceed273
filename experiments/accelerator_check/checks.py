"""What `make accelerator-check` checks and times. Each function runs in a worker of its own.

Each returns its figures, with `passed` if there is a right answer. Those that run our commands
leave the device to them.
"""

import dataclasses
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from co_jax import devices
from co_jax.errors import require
from co_jax.metrics import beats_chance
from co_jax.runs.history import read_rows
from co_jax.runs.locking import environment
from co_jax.runs.run import METRICS
from co_jax.training.trainer import Trainer
from experiments.accelerator_check.training import Training

Figures = dict[str, Any]
LOSS_TOLERANCE, LEAST_COSINE = 0.02, 0.9  # of a bfloat16 step against a float32 one
SEARCH_TOLERANCE = 0.003  # of the images
TIMING_SECONDS = 2.0


@dataclasses.dataclass(frozen=True)
class CheckedRun:
    """The run that is trained, killed and evaluated."""

    training: Training
    data: Path
    folder: Path
    examples: int  # for the timed evaluation
    compared_examples: int
    attacks: Sequence[str]  # those with gradients
    with_square: bool

    sprint: Training  # a second run, which is only timed and checked for learning

    def train(self, name: str) -> list[str]:
        training = self.sprint if name == "sprint" else self.training
        flags = training.flags(self.data, self.folder / name)
        return [sys.executable, "-m", "experiments.train", *flags]

    def rows(self, name: str) -> list[dict[str, Any]]:
        return read_rows(self.folder / name / METRICS)


def machine() -> Figures:
    return {"platform": jax.default_backend(), **environment()}


def _trainer(subject: CheckedRun, **changes: Any) -> Trainer:
    devices.configure()
    training = subject.training
    return Trainer(dataclasses.replace(training.config, **changes), training.dataset)


def step_against_float32(subject: CheckedRun) -> Figures:
    """One step from the same weights on the same batch. The momentum then holds its gradient."""
    losses, gradients = [], []
    for precision in ("bfloat16", "float32"):
        trainer = _trainer(subject, precision=precision)
        state = jax.device_get(trainer.advance(trainer.initial_state(), 0, 1))
        losses.append(float(state.totals["train_loss"]))
        gradient = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(state.optimizer)])
        gradients.append(np.float64(gradient) / np.linalg.norm(gradient))
    difference, cosine = abs(losses[0] / losses[1] - 1), float(np.vdot(*gradients))
    return {
        "passed": difference <= LOSS_TOLERANCE and cosine >= LEAST_COSINE,
        "relative_loss_difference": difference,
        "gradient_cosine": cosine,
    }


def step_time(subject: CheckedRun) -> Figures:
    figures: Figures = {"batch_size": subject.training.config.batch_size}
    for name, deterministic in {"deterministic": True, "not_deterministic": False}.items():
        trainer = _trainer(subject, deterministic=deterministic)
        state, count, seconds = trainer.advance(trainer.initial_state(), 0, 2), 1, 0.0
        while seconds < TIMING_SECONDS / 2:
            jax.block_until_ready(state)
            count, began = 2 * count, time.perf_counter()
            state = jax.block_until_ready(trainer.advance(state, 0, count))
            seconds = time.perf_counter() - began
        figures[f"{name}_seconds"] = seconds / count
    ratio = figures["deterministic_seconds"] / figures["not_deterministic_seconds"]
    is_gpu = jax.default_backend() == "gpu"  # elsewhere the two are one program
    advice = determinism_advice(ratio) if is_gpu else "Only a GPU heeds `deterministic`."
    return figures | {"deterministic_over_not": ratio, "advice": advice}


def determinism_advice(ratio: float) -> str:
    return (
        "Deterministic kernels are the default, and turn a GPU's autotuning off. Here a step takes "
        f"{abs(ratio - 1):.0%} {'more' if ratio >= 1 else 'less'} time with them. "
        "--set=deterministic=false trains without them; resume and zoom are then not exact."
    )


def _start(command: Sequence[str], errors: Path) -> "subprocess.Popen[str]":
    with errors.open("w") as log:
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)


def _lines(command: Sequence[str], folder: Path) -> tuple[list[tuple[float, str]], float]:
    """A command's output, with when each line came, and when it ended."""
    began, errors = time.perf_counter(), folder / "errors.txt"
    with _start(command, errors) as process:
        lines = [(time.perf_counter() - began, line) for line in process.stdout or ()]
    require(process.returncode == 0, errors.read_text().strip().rpartition("\n")[2])
    return lines, time.perf_counter() - began


def sprint(subject: CheckedRun) -> Figures:
    """The sprint recipe, which has its own network and optimiser, must learn."""
    figures, last = whole_run(subject, "sprint"), subject.rows("sprint")[-1]
    return figures | {
        "passed": beats_chance(last["clean_accuracy"], last["chance"], last["monitored_images"])
    }


def whole_run(subject: CheckedRun, name: str = "unbroken") -> Figures:
    """From the command to its exit, and the parts of its mean epoch."""
    lines, seconds = _lines(subject.train(name), subject.folder)
    ends = [at for at, line in lines if line.startswith("epoch")]
    rows = subject.rows(name)
    epoch = (ends[-2] - ends[0]) / (len(ends) - 2)  # every line but the last comes a burst late
    parts = {
        f"{part}_seconds": statistics.mean(row[f"{part}_seconds"] for row in rows[1:-1])
        for part in ("training", "monitor", "measurement")
    }
    return {
        "epochs": len(rows),
        "seconds": seconds,
        "seconds_to_first_epoch": ends[0],
        "epoch_seconds": epoch,
        **parts,
        "share_not_training": 1 - parts["training_seconds"] / epoch,
        "epochs_repeated_in_float32": sum(row.get("repeated_in_float32", 0) for row in rows),
        **{name: rows[-1][name] for name in ("clean_accuracy", "pgd_accuracy")},
    }


def kill_and_resume(subject: CheckedRun) -> Figures:
    """`kill -9` once an epoch is saved. Every epoch must then have the unbroken run's weights."""
    unbroken = [row["weights_sha256"] for row in subject.rows("unbroken")]
    require(len(unbroken) == subject.training.config.epochs, "The unbroken run did not finish.")
    with _start(subject.train("killed"), subject.folder / "errors.txt") as process:
        while process.poll() is None and not subject.rows("killed"):
            time.sleep(0.02)
        process.kill()
    saved = len(subject.rows("killed"))
    require(saved, "The run failed before it could be killed.")
    require(saved < len(unbroken), "The run ended before it could be killed. Raise --epochs.")
    _, seconds = _lines(subject.train("killed"), subject.folder)
    return {
        "passed": [row["weights_sha256"] for row in subject.rows("killed")] == unbroken,
        "killed_after_epoch": saved,
        "resume_seconds": seconds,
    }


def _evaluate(subject: CheckedRun, results: str, *flags: str) -> Figures:
    command = [sys.executable, "-m", "experiments.evaluate", "--checkpoint=final", "--json"]
    command += [f"--workdir={subject.folder / 'unbroken'}", f"--results={subject.folder / results}"]
    lines, seconds = _lines([*command, *flags], subject.folder)
    result = json.loads(lines[-1][1])
    return {"seconds": seconds} | {key: result[key] for key in ("examples", "accuracy", "rechecks")}


def fast_against_exact_search(subject: CheckedRun) -> Figures:
    flags = [f"--examples={subject.compared_examples}", f"--attacks={','.join(subject.attacks)}"]
    fast, exact = (
        _evaluate(subject, "compared", *flags, f"--search_precision={precision}")
        for precision in ("bfloat16", "float32")
    )
    gap = max(fast["accuracy"][name] - share for name, share in exact["accuracy"].items())
    return {"passed": gap <= SEARCH_TOLERANCE + 1e-9, "gap": gap, "fast": fast, "exact": exact}


def evaluation_time(subject: CheckedRun) -> Figures:
    attacks = [] if subject.with_square else [f"--attacks={','.join(subject.attacks)}"]
    return _evaluate(subject, "timed", f"--examples={subject.examples}", *attacks)
