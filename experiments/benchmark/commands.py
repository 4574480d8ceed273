"""Times commands from their start to their exit, cold and warm. It imports no JAX or PyTorch."""

import dataclasses
import os
import shutil
import signal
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


@dataclasses.dataclass(frozen=True)
class Command:
    name: str
    arguments: Sequence[str]  # Python's
    output: Path  # removed before each run, so that none resumes; the last run's stays
    environment: Mapping[str, str]
    read: Callable[[str], dict[str, float]] = lambda stdout: {}
    copied_from: Path | None = None  # what `output` holds when a run begins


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
    return finished


def cold_and_warm(command: Command, folder: Path) -> tuple[Finished, Finished]:
    with tempfile.TemporaryDirectory(dir=folder) as caches:
        return run(command, Path(caches)), run(command, Path(caches))


def race(
    commands: Sequence[Command], rounds: int, folder: Path, tell: Callable[[str], None]
) -> list[dict[str, Any]]:
    """Each command's figures. The first is ours, and its failure alone ends the race."""
    pairs: dict[str, list[tuple[Finished, Finished]]] = {each.name: [] for each in commands}
    errors: dict[str, str] = {}
    for index in range(rounds):
        for command in in_turn(commands, index):
            if command.name in errors:
                continue
            try:
                cold, warm = cold_and_warm(command, folder)
            except CommandError as error:
                if command is commands[0]:
                    raise
                errors[command.name] = str(error).removeprefix(f"{command.name} ")
                continue
            pairs[command.name].append((cold, warm))
            times = f"{cold.seconds:.1f} s cold, {warm.seconds:.1f} s warm"
            tell(f"  {command.name}, round {index + 1} of {rounds}: {times}")
    return [
        {"name": command.name, "error": errors[command.name]}
        if command.name in errors
        else _side(command, pairs[command.name], pairs[commands[0].name])
        for command in commands
    ]


def _side(
    command: Command, pairs: Sequence[Sequence[Finished]], ours: Sequence[Sequence[Finished]]
) -> dict[str, Any]:
    side: dict[str, Any] = {"name": command.name, "result": command.read(pairs[-1][-1].stdout)}
    for place, state in enumerate(STATES):
        figures = side[state] = summed_up([pair[place].seconds for pair in pairs])
        figures["peak_bytes"] = max(pair[place].peak_bytes for pair in pairs)
        if pairs is not ours:
            our_figures = summed_up([pair[place].seconds for pair in ours])
            figures["ratio"] = figures["median_seconds"] / our_figures["median_seconds"]
    return side
