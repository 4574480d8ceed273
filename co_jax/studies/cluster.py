"""Sends a sweep's runs through submitit: to Slurm, or to processes on this machine."""

import collections
import contextlib
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import filelock

from co_jax import devices, settings
from co_jax.errors import UserError, choose, import_extra, require
from co_jax.evaluation.inputs import OwnSearch
from co_jax.options.classes import CLASSES
from co_jax.options.resolve import own_code
from co_jax.options.user_code import OBJECT_PREFIX
from co_jax.options.user_searches import find_attacks, search_digests
from co_jax.signals import handling, interruptible
from co_jax.storage.buckets import address_of
from co_jax.storage.files import delete, local_path, write_atomically, write_json
from co_jax.studies import running
from co_jax.studies.folder import Folder
from co_jax.studies.plan import PlannedRun
from co_jax.studies.results import read_outcome
from co_jax.terminal import say

MOST_TIMEOUTS = 50  # requeues after a time limit; those after a preemption are not counted
LOCAL_ATTEMPTS = 6  # all that submitit's local executor allows one job, whatever it is told
WARNING_SECONDS = 90  # before the time limit, to save in
# Options that would change what a job is, or how it is found and requeued.
MANAGED = (
    "array",
    "nodes",
    "ntasks",
    "ntasks-per-node",
    "signal",
    "output",
    "error",
    "wrap",
    "no-requeue",
)
SLURM_OPTIONS = ("minutes", "gpus", "partition", "cpus", "memory_gb", "parallel", "sbatch")
EXECUTORS = {"slurm": SLURM_OPTIONS, "local": SLURM_OPTIONS[:2]}
Console = Callable[[int], running.SweepProgress]  # given the number of runs


@dataclass(frozen=True, kw_only=True)
class Resources:
    """For each run."""

    minutes: int = 240
    gpus: int = 1
    partition: str | None = None
    cpus: int = 4
    memory_gb: int = 16
    parallel: int = 64
    sbatch: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("minutes", "gpus", "cpus", "memory_gb", "parallel"):
            value, least = getattr(self, name), 0 if name == "gpus" else 1
            require(
                isinstance(value, int) and value >= least,
                f"`{name}` is a whole number of at least {least}, not {value!r}.",
            )
        require(str(self.partition).isprintable(), "`partition` must be a partition's name.")
        read_sbatch_options(self.sbatch)


def read_resources(executor: str | None, options: Mapping[str, Any]) -> Resources:
    allowed = () if executor is None else choose("executor", executor, EXECUTORS)
    for name in options:
        require(name in allowed, f"`{name}` needs `executor=slurm`.")
    return Resources(**options)


@dataclass(frozen=True)
class Job:
    """One run. Its state is in its folder, so a requeued job is just this, called again."""

    address: str  # of the sweep's folder
    import_path: Sequence[str]
    pickled_task: bytes
    console: Console

    def checkpoint(self) -> Any:
        """What submitit requeues."""
        return _submitit().helpers.DelayedSubmission(self)

    def task(self) -> PlannedRun:
        """With the settings as they were planned, and the user's code as it is now."""
        sys.path += [folder for folder in self.import_path if folder not in sys.path]
        task = pickle.loads(self.pickled_task)
        config = settings.from_plain(task.settings, task.make()[0], CLASSES)
        protocol = replace(task.protocol, found_attacks=find_attacks(task.protocol.found_attacks))
        config = replace(config, named=(config.method, config.model))
        return replace(task, planned=config, protocol=protocol)

    def __call__(self) -> None:
        devices.configure()
        folder, task, warned = Folder(local_path(self.address)), self.task(), []
        _out_of_time(folder, task).unlink(missing_ok=True)

        def save_first(number: int, frame: object) -> None:
            warned.append(number)
            signal.raise_signal(signal.SIGTERM)

        try:
            # submitit's own handler would requeue and exit in the middle of a batch.
            with interruptible(), handling(save_first, signal.SIGUSR2) as previous:
                running.work_through(
                    folder, collections.deque([task]), running.loader(), self.console(1)
                )
        except KeyboardInterrupt:
            # SIGTERM alone is a cancellation, or a preemption that Slurm requeues by itself.
            if warned and callable(requeue := previous[signal.SIGUSR2]):
                _out_of_time(folder, task).touch()
                requeue(signal.SIGUSR2, None)
            raise SystemExit(128 + signal.SIGTERM) from None
        outcome = read_outcome(folder, task)
        require(outcome.state == "done", f"{task.run} failed: {outcome.failure}")


def _out_of_time(folder: Folder, task: PlannedRun) -> Path:
    """It is there from a job's time limit until its next start."""
    return folder.submissions / f"{task.key}.out_of_time"


def _job(folder: Folder, task: PlannedRun, console: Console) -> Job:
    """What has a name goes by that name, as a pickled function loses its source."""
    attacks = task.protocol.found_attacks and list(map(_by_name, task.protocol.found_attacks))
    task = replace(task, planned=None, protocol=replace(task.protocol, found_attacks=attacks))
    pickled = import_extra("cloudpickle", "slurm").dumps(task)
    return Job(address_of(folder.path.resolve()), list(sys.path), pickled, console)


def _by_name(attack: str | OwnSearch) -> str | OwnSearch:
    has_file = isinstance(attack, OwnSearch) and not attack.name.startswith(OBJECT_PREFIX)
    return attack[0] if has_file else attack


def _submitit() -> Any:
    return import_extra("submitit", "slurm")


def check_jobs(folder: Folder, tasks: Sequence[PlannedRun]) -> None:
    """Refuses objects that would not reach another process as they are."""
    _submitit()
    cure = "Name your code as file.py:attribute, or leave `executor` out."
    for task in {task.make: task for task in tasks}.values():
        try:
            job = _job(folder, task, running.SweepProgress)
        except (pickle.PickleError, TypeError) as error:
            raise UserError(f"{task.run} cannot be sent to a job: {error}. {cure}") from None
        sent = job.task()
        digests = own_code(sent.config), search_digests(sent.protocol.found_attacks)
        require(
            digests == (task.code, task.protocol.searches),
            f"A job would not get the code of {task.run} as it is here. {cure}",
        )


def read_sbatch_options(texts: Sequence[str]) -> dict[str, str | bool]:
    options: dict[str, str | bool] = {}
    for text in [texts] if isinstance(texts, str) else texts:
        name, equals, value = text.removeprefix("--").partition("=")
        name = name.replace("_", "-")
        require(
            name.replace("-", "").isalnum() and (value or not equals) and text.isprintable(),
            f"Cannot read the option {text!r}. Write it as `sbatch=account=lab`, or "
            "`sbatch=exclusive`.",
        )
        require(name not in MANAGED, f"The sweep sets sbatch's {name} itself. Leave it out.")
        require(name != "time", "Set the time limit with `minutes`.")
        options[name] = value or True
    return options


def check_slurm() -> None:
    require(
        all(map(shutil.which, ("sbatch", "squeue", "srun"))),
        "Slurm's commands are not on PATH. Run this on a login node, or leave `executor` out.",
    )


def submit(
    folder: Folder, tasks: Sequence[PlannedRun], resources: Resources, console: Console
) -> None:
    new, queued = _submit_missing(folder, tasks, resources, console)
    for run, job in new.items():
        say(f"Job {job}: {run}")
    say(
        f"Submitted {len(new)}; {len(queued)} queued or running already. Logs go to "
        f"{folder.submissions / 'logs'}. For the results so far, run experiments.report on the "
        "sweep. The same command again submits only runs that are neither done nor queued."
    )


def _submit_missing(
    folder: Folder, tasks: Sequence[PlannedRun], resources: Resources, console: Console
) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the ids, by run, of the new jobs and of those that Slurm had already."""
    submitit, record = _submitit(), folder.submissions / "slurm.json"
    with filelock.FileLock(folder.submissions / "slurm.lock"):
        ids = json.loads(record.read_bytes()) if record.exists() else {}
        active = _active_jobs() if ids else set()
        queued = {task.run: ids[task.key] for task in tasks if ids.get(task.key) in active}
        # A job may have finished since the tasks were listed.
        folder.refresh()
        new = [
            task
            for task in tasks
            if task.run not in queued and read_outcome(folder, task).state != "done"
        ]
        if not new:
            return {}, queued
        executor = submitit.SlurmExecutor(
            folder.submissions / "logs", max_num_timeout=MOST_TIMEOUTS
        )
        executor.update_parameters(**_slurm_parameters(resources))
        try:
            jobs = executor.submit_array([_job(folder, task, console) for task in new])
        except submitit.core.utils.FailedJobError as error:
            cause = str(error).strip().rpartition("\n")[2].removeprefix("sbatch: error: ")
            raise UserError(f"Slurm refused the jobs: {cause}. Check the Slurm flags.") from None
        submitted = list(zip(new, jobs, strict=True))
        write_json(record, ids | {task.key: job.job_id for task, job in submitted})
        for task in new:
            delete(folder.failure(task))
    return {task.run: job.job_id for task, job in submitted}, queued


def run_locally(
    folder: Folder, tasks: Sequence[PlannedRun], resources: Resources, console: Console
) -> None:
    """One process per run, one at a time, so that a crash costs only that run."""
    executor = _submitit().LocalExecutor(folder.submissions / "logs", max_num_timeout=MOST_TIMEOUTS)
    executor.update_parameters(
        timeout_min=resources.minutes,
        signal_delay_s=_warning_seconds(resources),
        gpus_per_node=resources.gpus,
        stderr_to_stdout=True,
    )
    with interruptible(), contextlib.closing(console(len(tasks))) as progress:
        for task in tasks:
            progress.began(task)
            delete(folder.failure(task))
            for _ in range(0, MOST_TIMEOUTS, LOCAL_ATTEMPTS):
                _out_of_time(folder, task).unlink(missing_ok=True)
                _see_through(job := executor.submit(_job(folder, task, console)))
                if not _out_of_time(folder, task).exists():
                    break
            folder.refresh_run(task)
            if read_outcome(folder, task).state not in ("done", "failed"):
                line = f"Its process ended early. See {job.paths.stdout}.\n"
                write_atomically(folder.failure(task), line)
            progress.ended(read_outcome(folder, task))


def _see_through(job: Any) -> None:
    try:
        _wait(job)
    except KeyboardInterrupt:
        if not job.done():
            os.kill(int(job.job_id), signal.SIGTERM)  # its controller passes this on
            _wait(job)
        raise


def _wait(job: Any) -> None:
    while not job.done():
        time.sleep(0.2)


def _warning_seconds(resources: Resources) -> int:
    return min(WARNING_SECONDS, resources.minutes * 60 // 4)


def _slurm_parameters(resources: Resources) -> dict[str, Any]:
    """An option that the user gives replaces those of ours that sbatch would refuse beside it."""
    given = read_sbatch_options(resources.sbatch)
    has_gpus = any(name.startswith("gpus") for name in given) or "gpu" in str(given.get("gres"))
    cpus = None if "cpus-per-gpu" in given else given.get("cpus-per-task", resources.cpus)
    has_memory = given.keys() & {"mem", "mem-per-cpu", "mem-per-gpu"}
    return {
        "job_name": "co_jax",
        "partition": resources.partition,
        "time": resources.minutes,
        "gpus_per_node": None if has_gpus else resources.gpus or None,
        "cpus_per_task": cpus,
        "srun_args": [f"--cpus-per-task={cpus}"] if cpus else [],  # Slurm 22.05 to 23.02 need it
        "ntasks_per_node": 1,
        "mem": None if has_memory else f"{resources.memory_gb}G",
        "array_parallelism": resources.parallel,
        "signal_delay_s": _warning_seconds(resources),
        "stderr_to_stdout": True,
        "additional_parameters": {"requeue": True, **given},
    }


def _active_jobs() -> set[str]:
    """From squeue, since submitit's sacct knows nothing on a cluster without accounting."""
    command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    require(
        answer.returncode == 0,
        f"squeue failed ({' '.join(answer.stderr.split())}), so nothing was submitted. Try again.",
    )
    return set(answer.stdout.split())
