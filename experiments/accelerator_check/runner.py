"""Runs the checks of `checks.py` in turn, within a time limit. It never touches the device."""

import dataclasses
import tempfile
import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

from co_jax import hardware
from co_jax.data import Dataset, load_dataset
from co_jax.errors import UserError, require
from co_jax.storage.files import write_json
from experiments.accelerator_check import checks
from experiments.accelerator_check.training import CIFAR_EPOCHS, Training, patterns, resized
from experiments.accelerator_check.workers import Worker, WorkerError

# In order, each with the largest share of the whole time that it may take. The run comes first, so
# that it finds nothing compiled.
CHECKS = {
    "whole_run": 0.35,
    "kill_and_resume": 0.25,
    "step_against_float32": 0.25,
    "step_time": 0.2,
    "sprint": 0.35,
    "evaluation_time": 0.35,
    "fast_against_exact_search": 0.5,
}
CPU_MODEL, CPU_IMAGES, CPU_EPOCHS, CPU_EXAMPLES = "mnist_cnn", 10_000, 4, 64


@dataclasses.dataclass(frozen=True)
class CheckOptions:
    """None leaves a size to the device: the full one on an accelerator."""

    output: Path
    minutes: float
    data: str | None = None
    model: str | None = None
    overrides: Sequence[str] = ()
    epochs: int | None = None
    train_examples: int | None = None
    examples: int | None = None


def make_subject(
    choices: CheckOptions, given: Dataset | None, on_cpu: bool, folder: Path
) -> checks.CheckedRun:
    count = choices.train_examples or (CPU_IMAGES if on_cpu else 50_000)
    dataset = resized(given, min(count, len(given.train_labels))) if given else patterns(count)
    training = Training(
        recipe="cyclic",
        model=choices.model or (CPU_MODEL if on_cpu else "preact_resnet18"),
        overrides=choices.overrides,
        epochs=choices.epochs or (CPU_EPOCHS if on_cpu else CIFAR_EPOCHS),
        batch_size=None,
        dataset=dataset,
        source=choices.data or "made-up CIFAR-shaped patterns",
    )
    training.write_data(folder / "data.npz")
    examples = choices.examples or (CPU_EXAMPLES if on_cpu else 10_000)
    attacks = ["pgd_50_10", "apgd_ce", *([] if on_cpu else ["apgd_t"])]
    sizes = examples, min(examples, 1000)
    sprint = dataclasses.replace(
        training,
        recipe="sprint",
        model="small_resnet",
        overrides=["model.width=8"] if on_cpu else [],
        epochs=choices.epochs or (CPU_EPOCHS if on_cpu else None),
    )
    data = folder / "data.npz"
    return checks.CheckedRun(training, data, folder, *sizes, attacks, not on_cpu, sprint)


def attempt(
    name: str, seconds: float, environment: dict[str, str], *arguments: Any
) -> checks.Figures:
    """A check's figures and status. Whatever happens to it, the next can run."""
    began = time.monotonic()
    with Worker(checks.__name__, environment) as worker:
        worker.send(name, *arguments)
        try:
            require(worker.has_replied(max(seconds, 0)), "It ran out of time. Raise --minutes.")
            figures = worker.receive().value
            status = {True: "passed", False: "failed", None: "measured"}[
                figures.pop("passed", None)
            ]
        except (UserError, WorkerError) as error:
            status, figures = "failed", {"error": str(error)}
    return {"status": status, **figures, "check_seconds": time.monotonic() - began}


def check_accelerator(choices: CheckOptions) -> Generator[tuple[str, checks.Figures], None, None]:
    """Each check's name and result, once that is in the JSON file."""
    limit = 60 * choices.minutes
    deadline = time.monotonic() + limit
    require(not choices.output.exists(), f"{choices.output} exists. Move it, or give --output.")
    given = None if choices.data is None else load_dataset(choices.data)
    with tempfile.TemporaryDirectory(prefix="co_jax_check_") as folder:
        environment = {hardware.ACCELERATOR_PATH: "1", "JAX_COMPILATION_CACHE_DIR": f"{folder}/jax"}
        machine = attempt("machine", limit / 4, environment)
        subject = make_subject(choices, given, machine.get("platform") == "cpu", Path(folder))
        report = {"finished": False, "subject": subject.training.about(), "machine": machine}
        choices.output.parent.mkdir(parents=True, exist_ok=True)
        write_json(choices.output, report)
        yield "machine", machine
        for name, share in CHECKS.items():
            seconds = min(share * limit, deadline - time.monotonic())
            report[name] = result = attempt(name, seconds, environment, subject)
            write_json(choices.output, report)
            yield name, result
        write_json(choices.output, report | {"finished": True})
