"""Times commands from their start to their exit, cold and warm. It imports no JAX or PyTorch."""

import dataclasses
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from co_jax.errors import UserError
from experiments.accelerator_check.workers import Worker
from experiments.benchmark.rounds import in_turn, summed_up

STATES = ("cold", "warm")
CACHES = (
    "JAX_COMPILATION_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "PYTORCH_KERNEL_CACHE_PATH",
    "CUDA_CACHE_PATH",
)


class CommandError(UserError):
    """A command ended badly. The message holds its last line."""


class Finished(NamedTuple):
    status: int
    seconds: float
    peak_bytes: int
    stdout: str
    stderr: str
    untimed_seconds: float = 0.0  # what the rest would take, if the job was cut short

    @property
    def whole_seconds(self) -> float:
        return self.seconds + self.untimed_seconds


@dataclasses.dataclass(frozen=True)
class Command:
    name: str
    arguments: Sequence[str]  # Python's
    output: Path  # removed before each run, so that none resumes; the last run's stays
    environment: Mapping[str, str]
    read: Callable[[str], dict[str, float]] = lambda stdout: {}
    copied_from: Path | None = None  # what `output` holds when a run begins
    rest: Callable[[str], float] = lambda stdout: 0.0  # a run's `untimed_seconds`


def end_with(parent: int) -> None:
    """A killed benchmark must not leave an hour's job running. The worker leads its own group."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(os.getpid(), signal.SIGKILL)


def launch(arguments: Sequence[str]) -> Finished:
    """Runs in a small worker, since on Linux a child's peak memory starts from its parent's."""
    threading.Thread(target=end_with, args=(os.getppid(),), daemon=True).start()
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        began = time.perf_counter()
        process = subprocess.Popen([sys.executable, *arguments], stdout=stdout, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        out, err = (file.read().decode(errors="replace") for file in (stdout, stderr))
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Finished(process.returncode, seconds, peak, out, err)


def run(command: Command, caches: Path) -> Finished:
    if command.output.exists():
        shutil.rmtree(command.output)
    if command.copied_from:
        shutil.copytree(command.copied_from, command.output)
    environment = {name: str(caches / name.lower()) for name in CACHES}
    for folder in environment.values():
        Path(folder).mkdir(parents=True, exist_ok=True)
    environment |= {"JAX_ENABLE_COMPILATION_CACHE": "true", **command.environment}
    with Worker(__name__, environment) as worker:
        finished: Finished = worker.call("launch", command.arguments)
    if finished.status:
        last = finished.stderr.strip().rpartition("\n")[2].removeprefix("error: ")
        raise CommandError(f"{command.name} ended with status {finished.status}. {last}".strip())
    return finished._replace(untimed_seconds=command.rest(finished.stdout))


def cold_and_warm(command: Command, folder: Path, warm: bool = True) -> list[Finished]:
    with tempfile.TemporaryDirectory(dir=folder) as caches:
        return [run(command, Path(caches)) for _ in STATES[: 1 + warm]]


def race(
    commands: Sequence[Command],
    rounds: int,
    folder: Path,
    tell: Callable[[str], None],
    warm: bool = True,
) -> list[dict[str, Any]]:
    """Each command's figures, with ratios to the first. Its failure alone ends the race."""
    pairs: dict[str, list[list[Finished]]] = {each.name: [] for each in commands}
    errors: dict[str, str] = {}
    for index in range(rounds):
        for command in in_turn(commands, index):
            if command.name in errors:
                continue
            try:
                pair = cold_and_warm(command, folder, warm)
            except CommandError as error:
                if command is commands[0]:
                    raise
                errors[command.name] = str(error).removeprefix(f"{command.name} ")
                continue
            pairs[command.name].append(pair)
            times = ", ".join(map(_told, pair, STATES))
            tell(f"  {command.name}, round {index + 1} of {rounds}: {times}")
    return [
        {"name": command.name, "error": errors[command.name]}
        if command.name in errors
        else _side(command, pairs[command.name], pairs[commands[0].name])
        for command in commands
    ]


def _told(run: Finished, state: str) -> str:
    scaled = f" (scaled up: {run.whole_seconds:.1f} s)" if run.untimed_seconds else ""
    return f"{run.seconds:.1f} s {state}{scaled}"


def _side(
    command: Command, pairs: Sequence[Sequence[Finished]], first: Sequence[Sequence[Finished]]
) -> dict[str, Any]:
    side: dict[str, Any] = {"name": command.name, "result": command.read(pairs[-1][-1].stdout)}
    for place, state in enumerate(STATES[: len(pairs[0])]):
        runs = [pair[place] for pair in pairs]
        figures = side[state] = summed_up([each.whole_seconds for each in runs])
        figures["peak_bytes"] = max(each.peak_bytes for each in runs)
        if any(each.untimed_seconds for each in runs):
            figures["scaled_from_seconds"] = statistics.median(each.seconds for each in runs)
        if pairs is not first:
            firsts = statistics.median(pair[place].whole_seconds for pair in first)
            figures["ratio"] = figures["median_seconds"] / firsts
    return side
