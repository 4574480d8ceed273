"""Trains and evaluates a plan's runs in this process, so that data and compiled code are shared.

Each accelerator, or group of them, has a thread that takes one run at a time.
"""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import math
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from co_jax import devices, settings
from co_jax.data import Dataset
from co_jax.data.checks import check_dataset
from co_jax.data.sources import read_dataset
from co_jax.errors import UserError, require
from co_jax.evaluation.inputs import check_searches, check_steps, checked_settings
from co_jax.options.config import Config
from co_jax.options.resolve import KINDS, fitted, needs_own_code, own_code
from co_jax.options.user_code import find_measurement
from co_jax.progress import Progress
from co_jax.runs.evaluations import evaluate_checkpoint
from co_jax.runs.formats import Traces
from co_jax.runs.locking import edited_parts, is_same_name
from co_jax.runs.migrations import method_as_begun
from co_jax.runs.replays import load_replays, save_replay
from co_jax.runs.run import CONFIG, Run
from co_jax.signals import PASSED_ON, interruptible, stop_requests
from co_jax.storage.buckets import address_of
from co_jax.storage.files import delete, write_atomically
from co_jax.storage.leases import TakenError
from co_jax.storage.outputs import withdraw
from co_jax.storage.remote import UnreachableError
from co_jax.studies.folder import Folder
from co_jax.studies.plan import Plan, PlannedRun, identity
from co_jax.studies.results import RunResult, has_code_of, read_outcome
from co_jax.traces import tracer_digest
from co_jax.training.loop import train
from co_jax.training.monitor import Monitor
from co_jax.training.replay import stretch, zoom
from co_jax.training.trainer import Trainer, has_own_code

MOST_REPLAY_ROWS = 800  # the paper's replay has 784
REPLAY_EXAMPLES = 128
_DRAWING = threading.Lock()  # Matplotlib's settings are the whole process's
Load = Callable[[str], Dataset]


class SweepProgress(Progress):
    """The trainer's calls, between those of the sweep."""

    def __init__(self, total: int = 0) -> None:
        self.total = total  # runs

    def spread(self, threads: int) -> None:
        """So many runs are under way at a time, each in a thread of its own."""

    def began(self, task: PlannedRun) -> None: ...

    def evaluating(self) -> None:
        """Called after every few passes of an attack."""

    def ended(self, outcome: RunResult) -> None: ...


@dataclasses.dataclass
class _Pausing(Progress):
    pause: Callable[[], None]

    def advanced(self, step: int) -> None:
        self.pause()


def loader() -> Load:
    """Loads each data set once."""
    return functools.cache(read_dataset)


def bind(folder: Folder, plan: Plan, load: Load, on_edit: str | None = None) -> Plan:
    """Points each task at a run with its configuration, code and data, if the folder has one.

    A run whose code has been edited since is refused, unless `on_edit` is `accept`, which uses it,
    or `retrain`, which leaves it be and starts another.
    """
    existing = []
    for file in sorted(folder.runs.glob(f"*/{CONFIG}")):
        with contextlib.suppress(UserError):  # if a task needs it, that task fails
            existing.append(Run.open(file.parent))

    protocol = plan.tasks[0][0].protocol
    for source in dict.fromkeys(task.config.data for tasks in plan.tasks for task in tasks):
        check_dataset(load(source), source, is_new=not existing)

    @functools.cache  # it may read a file of weights
    def fitted_fields(config: Config) -> dict[str, Any]:
        found, _ = fitted(config, load(config.data).at_size(config.image_size))
        return {name: getattr(found, name) for name in ("validation", "model", "weights")}

    @functools.cache
    def traces_of(config: Config) -> Traces:
        dataset, traces = load(config.data).at_size(config.image_size), {}
        with contextlib.suppress(Exception):  # `check` or the run itself says what is wrong
            own = checked_settings(0, protocol.found_attacks, 1, 0).own
            traces = check_searches(own, config.norm, dataset.test_images.shape[1:])
            traces |= Trainer(config, dataset).traces if has_own_code(config) else {}
        return traces and {"tracer": tracer_digest()} | traces

    def plain_of(config: Config) -> dict[str, Any]:
        fields = fitted_fields(dataclasses.replace(config, seed=0, epsilon=0.0))
        return settings.to_plain(dataclasses.replace(config, **fields))

    def begun_with(config: Config) -> list[Run]:
        """The runs that have it, with any seed."""
        plain, digest = plain_of(config), load(config.data).at_size(config.image_size).digest
        return [r for r in existing if _is_alike(r, plain | {"seed": r.settings["seed"]}, digest)]

    def as_begun(tasks: Sequence[PlannedRun]) -> Sequence[PlannedRun]:
        """All seeds of a row keep the ATAS of format 4, and the resizing, that it began with."""
        config = tasks[0].config
        if (method := method_as_begun(config.method, 4)) != config.method:
            old = dataclasses.replace(config, method=method, named=(method, config.model))
            if any(run.first_format < 5 for run in begun_with(old)):
                config, tasks = old, [_with_config(task, old) for task in tasks]
        if config.weights and not config.fork and (begun := begun_with(config)):
            oldest = min(begun, key=lambda run: run.first_format)
            address = address_of(oldest.path.resolve())
            return [dataclasses.replace(task, resized_like=address) for task in tasks]
        return tasks

    def bound(task: PlannedRun) -> PlannedRun:
        config = task.config
        dataset, wanted = load(config.data).at_size(config.image_size), plain_of(config)
        traces = traces_of(dataclasses.replace(config, seed=0, epsilon=0.0))
        task = dataclasses.replace(task, traces=traces)
        for namesake in (each for each in existing if each.path.name == task.run):
            namesake.check_data(task.config.data, dataset.digest)
        alike = [run for run in existing if _is_alike(run, wanted, dataset.digest)]
        alike.sort(key=lambda run: run.path.name != task.run)
        run = _run_for(task, wanted, alike, on_edit)
        name = run.path.name if run else task.run
        taken = {each.path.name for each in existing}
        while run is None and name in taken:  # its run has since taken up other code
            name += "_"
        return dataclasses.replace(
            task, run=name, examples=len(dataset.test_labels[: task.examples])
        )

    return dataclasses.replace(plan, tasks=[[*map(bound, as_begun(row))] for row in plan.tasks])


def _with_config(task: PlannedRun, config: Config) -> PlannedRun:
    config = dataclasses.replace(config, seed=task.config.seed)
    return dataclasses.replace(task, planned=config, settings=settings.to_plain(config))


def _is_alike(run: Run, wanted: Mapping[str, Any], data_digest: str) -> bool:
    """In all but the user's own code, and how its files were named."""
    own = {f"{kind}_name": None for kind in KINDS if needs_own_code(wanted, kind)}
    is_same = identity(run.settings) | own == identity(wanted) | own
    return is_same and run.data.digest == data_digest


def _run_for(
    task: PlannedRun, wanted: Mapping[str, Any], alike: Sequence[Run], on_edit: str | None
) -> Run | None:
    for run in alike:
        if not edited_parts(run, wanted, task.code, task.traces):
            return run
    for run in alike if on_edit != "retrain" else ():
        if all(is_same_name(run.settings, wanted, kind) for kind in KINDS):
            edited = " and ".join(edited_parts(run, wanted, task.code, task.traces))
            require(
                on_edit == "accept",
                f"Your {edited}'s code is not what {run.path} was trained with. Pass "
                "`edited_code=retrain` to train such rows anew, or accept to keep their runs.",
            )
            return run
    return None


def pending(outcomes: Sequence[RunResult]) -> list[PlannedRun]:
    return [outcome.task for outcome in outcomes if outcome.state != "done"]


def check(tasks: Sequence[PlannedRun], load: Load) -> None:
    """Refuses settings that do not suit the data, by tracing each distinct step."""
    for task in tasks:
        config = task.config
        check_steps(config.method, config.evaluation_step, config.epsilon)
    for task in tasks[:1]:
        own = checked_settings(0, task.protocol.found_attacks, 1, 0).own
        check_searches(own, task.config.norm, load(task.config.data).test_images.shape[1:])
    measurements = [
        find_measurement(name) for task in tasks[:1] for name in task.protocol.measurements
    ]
    for config in dict.fromkeys(
        dataclasses.replace(task.config, seed=0, epsilon=0.0) for task in tasks
    ):
        try:
            Monitor(Trainer(config, load(config.data)), measurements=measurements)
        except UserError as error:
            raise UserError(f"With {config.method_name}: {error}") from None
        except Exception:
            continue  # a fault in one method's code fails its own runs, with the traceback


def device_groups(devices_per_run: int) -> list[Sequence[jax.Device]]:
    local = jax.local_devices()
    require(
        isinstance(devices_per_run, int) and 0 < devices_per_run <= len(local),
        f"`devices_per_run` must be from 1 to the {len(local)} that this machine has.",
    )
    firsts = range(0, len(local) - devices_per_run + 1, devices_per_run)
    return [local[first : first + devices_per_run] for first in firsts]


def run_tasks(
    folder: Folder,
    tasks: Sequence[PlannedRun],
    load: Load,
    progress: SweepProgress,
    groups: Sequence[Sequence[jax.Device]],
) -> None:
    """SIGTERM and Ctrl-C save every current run and raise KeyboardInterrupt."""
    waiting, groups = collections.deque(tasks), groups[: max(len(tasks), 1)]
    progress.spread(len(groups))

    def work(group: Sequence[jax.Device]) -> None:
        with devices.assigned(group):
            work_through(folder, waiting, load, progress)

    if len(groups) == 1:
        return work(groups[0])
    with stop_requests() as stop, ThreadPoolExecutor(len(groups)) as threads:

        def work_until_stopped(group: Sequence[jax.Device]) -> None:
            PASSED_ON.set(stop)
            try:
                work(group)
            except BaseException:
                stop.set()
                raise

        begun = [
            threads.submit(contextvars.copy_context().run, work_until_stopped, each)
            for each in groups
        ]
        errors = [error for each in begun if (error := each.exception())]
    for error in sorted(errors, key=lambda error: isinstance(error, KeyboardInterrupt)):
        raise error
    return None


def work_through(
    folder: Folder, waiting: collections.deque[PlannedRun], load: Load, progress: SweepProgress
) -> None:
    """Leaves a run that another process holds until last, and then waits for it.

    Threads may share `waiting`. SIGTERM and Ctrl-C save the run, and raise KeyboardInterrupt.
    """
    refusals: collections.Counter[str] = collections.Counter()
    with interruptible() as raise_if_signalled:
        while task := _next(waiting):
            with folder.lock(task) as is_ours:
                if is_ours:
                    folder.refresh_run(task)
                    if read_outcome(folder, task).state != "done":
                        progress.began(task)
                        try:
                            _attempt(folder, task, load, progress, raise_if_signalled)
                        except TakenError as error:
                            progress.note(str(error))
                            waiting.append(task)
                            continue
                    progress.ended(read_outcome(folder, task))
                else:
                    refusals[task.run] += 1
                    if refusals[task.run] == 2:
                        progress.note(f"Waiting for {task.run}, which another process has.")
                    time.sleep(refusals[task.run] > 1)
                    waiting.append(task)
            raise_if_signalled()


def _next(waiting: collections.deque[PlannedRun]) -> PlannedRun | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None


def _attempt(
    folder: Folder, task: PlannedRun, load: Load, progress: SweepProgress, pause: Callable[[], None]
) -> None:
    delete(folder.failure(task))
    try:
        _carry_out(folder, task, load(task.config.data), progress, pause)
    except TakenError:
        raise
    except Exception as error:
        pause()  # a library may have wrapped the interrupt in an error of its own
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        line = " ".join(cause.split())[:400]
        folder.jobs.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(UnreachableError):  # this process's copy still tells of it
            write_atomically(folder.failure(task), f"{line}\n\n{traceback.format_exc()}")


def _carry_out(
    folder: Folder,
    task: PlannedRun,
    dataset: Dataset,
    progress: SweepProgress,
    pause: Callable[[], None],
) -> None:
    def on_pass(_: object) -> None:
        progress.evaluating()
        pause()

    path, config = folder.runs / task.run, task.config
    dataset = dataset.at_size(config.image_size)
    require(
        own_code(config) == task.code,
        "Your code was edited after the sweep began. Run its command again.",
    )
    # `bind` lets a run with other code through only if the user accepts that.
    is_trained = read_outcome(folder, task).summary and has_code_of(Run.open(path), task)
    if not is_trained:
        given: dict[str, Any] = {
            "dataset": dataset,
            "measurements": task.protocol.measurements,
            "parent": _parent(task),
        }
        if train(config, path, progress, edited_code="accept", **given) == "interrupted":
            raise KeyboardInterrupt
    require(
        has_code_of(Run.open(path), task),
        "Your code computes something else than when the sweep began. Run its command again.",
    )
    pause()
    saved = Run.open(path).settings
    own = (getattr(config, kind) if needs_own_code(saved, kind) else None for kind in KINDS)
    run = Run.open(path, *own, optimizer=config.optimizer, data=dataset)
    asked: dict[str, Any] = {"examples": task.examples, "attacks": task.protocol.found_attacks}
    asked |= {"search_precision": config.search_precision, "split": task.protocol.split}
    for checkpoint in task.protocol.checkpoints:
        if checkpoint not in read_outcome(folder, task).evaluations:
            evaluate_checkpoint(run, checkpoint, dataset=dataset, on_progress=on_pass, **asked)
    if task.protocol.replays:
        _replay_and_report(run, task, dataset, progress, pause)


def _parent(task: PlannedRun) -> Run | None:
    """The run that it is forked from, or else the one whose resizing it takes."""
    if task.config.fork and task.make:
        return task.make()[1]
    return Run.open(task.resized_like) if task.resized_like else None


def _replay_and_report(
    run: Run, task: PlannedRun, dataset: Dataset, progress: SweepProgress, pause: Callable[[], None]
) -> None:
    from co_jax.plots.report import write_report

    if run.summary()["episodes"] and not load_replays(run.path):
        withdraw([run.path / "report.html"])  # it would lack the replay
        start, end = stretch(run, None, None)
        progress.note(f"Replaying epochs {start} to {end} of {task.run}.")
        every = math.ceil((end - start) * run.steps_per_epoch / MOST_REPLAY_ROWS)
        examples = min(REPLAY_EXAMPLES, task.examples or REPLAY_EXAMPLES)
        asked: dict[str, Any] = {"examples": examples, "measurements": task.protocol.measurements}
        save_replay(
            run.path, zoom(run, dataset, start, end, every=every, progress=_Pausing(pause), **asked)
        )
    with _DRAWING:
        pause()
        write_report([run], data=task.config.data, progress=progress.note)
