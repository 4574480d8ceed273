"""`co_jax.sweep`."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from co_jax.api.arguments import NO_AUGMENTATION, front_door, given_data, listed, scratch_folder
from co_jax.errors import require, unknown
from co_jax.optimizers import OptaxOptimizer
from co_jax.options.user_code import find_optimizer
from co_jax.studies import cluster, running
from co_jax.studies.changes import list_changes
from co_jax.studies.choosing import as_text
from co_jax.studies.console import SweepConsole
from co_jax.studies.folder import Folder
from co_jax.studies.plan import PlannedRun, count, make_plan
from co_jax.studies.report.folder_files import write_results
from co_jax.studies.results import read_results
from co_jax.studies.study import Study
from co_jax.studies.sweeping import DryRun, Sweep
from co_jax.terminal import say
from co_jax.types import Measurement

FOR_PLAN = ("recipe", "epochs", "norm", "epsilon_scale", "examples", "attacks", "weights", "fork")
AS_OVERRIDES = ("search_precision", "image_size", "extra_data", "validation")


@front_door
def sweep(
    study: str | Study | None = None,
    *,
    methods: Sequence[Any] | Mapping[str, Any] | None = None,
    epsilons: Sequence[float | str] | None = None,
    vary: Sequence[str] = (),
    tune: Sequence[str] = (),
    seeds: int | Sequence[int] | None = None,
    model: Any = None,
    data: Any = None,
    optimizer: Any = None,
    guard: bool = False,
    measurements: Sequence[str | Measurement] = (),
    workdir: str | Path | None = None,
    name: str | None = None,
    title: str | None = None,
    devices_per_run: int = 1,
    overrides: Sequence[str] = (),
    edited_code: str | None = None,
    dry_run: bool = False,
    executor: str | None = None,
    progress: bool = True,
    **choices: Any,
) -> Sweep:
    """Trains and evaluates a grid of runs. With a `workdir`, the same call again goes on.

    Args:
        study: A built-in study's name, a `co_jax.studies.Study`, or `file.py:study`. Without one,
            `methods`, `epsilons` and `vary` make a grid.
        methods: Names or methods. A mapping, or `LABEL=METHOD`, gives each its label in the table.
            With a study, the rows to keep, and any to add.
        epsilons: The radii; with a study, those to keep.
        vary: Settings with several values, as `["method.attack.step=0.5,1"]`. Each applies to the
            methods that have it. `model`, `data`, `recipe` and `weights` vary too.
        tune: Written as `vary`. A row tries each combination with the first seed. Only the one with
            the best worst case on the held-out images gets all seeds, and is tested.
        seeds: How many, from 0; or which. Rows times seeds may come to 2,000 runs at most.
        model: As for `train`.
        data: As for `train`.
        optimizer: As for `train`.
        guard: Whether to guard every run. `overrides` sets its fields.
        measurements: As for `train`. Runs that are finished already do not get them.
        workdir: The folder or address for the runs, tables and figures. Without one, they last as
            long as this process.
        name: The study's name in that folder.
        title: It opens the tables' captions.
        devices_per_run: The machine's accelerators train side by side, so many to a run.
        overrides: Settings for every run, as `["batch_size=64"]`; or for one row, as
            `["Ours:awp=0.01"]`.
        edited_code: If your code has changed, `"retrain"` trains its rows anew and `"accept"` keeps
            their runs.
        dry_run: Trains and writes nothing. The result prints as the list of runs.
        executor: `"slurm"` submits a job for each run and returns; `"local"` gives each a process
            on this machine. Your data must have a name or a path, and it is best to name your
            code as `file.py:attribute`.
        progress: Whether to show each run's progress.
        **choices: `recipe`, `epochs`, `norm`, `epsilon_scale`, `examples` (test images), and
            `attacks` and `search_precision` as for `evaluate`; `weights`, `image_size`,
            `extra_data`, `validation` and `fork` as for `train`. With an executor, a job's
            `minutes` (240) and `gpus` (1). With Slurm, also its `partition`, `cpus` (4) and
            `memory_gb` (16), the most jobs in `parallel` (64), and any `sbatch` options, as
            `["account=lab"]`.

    Returns:
        The results. A run that fails stops no other, and is listed in `failures`.
    """
    allowed = (*FOR_PLAN, *AS_OVERRIDES, *cluster.SLURM_OPTIONS)
    for choice in choices.keys() - {*allowed}:
        raise unknown("argument", choice, allowed)
    choices = {key: value for key, value in choices.items() if value is not None}
    options = {key: choices.pop(key) for key in cluster.SLURM_OPTIONS if key in choices}
    resources = cluster.read_resources(executor, options)
    data_name, dataset = given_data(data)
    if executor:
        require(devices_per_run == 1, "With `executor`, give `gpus` in place of `devices_per_run`.")
        require(not dataset, "A job cannot be given arrays. Save them as an .npz, and name that.")
    if executor == "slurm" and not dry_run:
        require(workdir, "Give a `workdir` that the jobs can reach.")
        cluster.check_slurm()
    require(isinstance(guard, bool), "`guard` is True or False. Set its fields with `overrides`.")
    is_plain = dataset and study is None and not choices.keys() & {"recipe", "fork"}
    overrides = [
        *["guard=true"] * guard,
        *(NO_AUGMENTATION if is_plain else ()),
        *listed(overrides),
        *(f"{key}={as_text(choices.pop(key))}" for key in AS_OVERRIDES if key in choices),
    ]
    choices |= {"study": study, "methods": methods, "epsilons": listed(epsilons), "seeds": seeds}
    choices |= {"vary": listed(vary), "measurements": listed(measurements), "overrides": overrides}
    choices |= {"model": model, "data": data_name, "optimizer": _optax(optimizer)}
    choices["tune"] = listed(tune)
    plan = make_plan(name=name, title=title, **choices)
    folder = Folder.at(scratch_folder() if workdir is None else workdir)
    folder.check()
    load = (lambda _: dataset) if dataset else running.loader()
    if dry_run:
        # With no runs to compare and no weights to fit, it needs no data.
        if folder.runs.exists() or any(task.sources["weights"] for task in plan.unique_tasks):
            plan = running.bind(folder, plan, load, edited_code)
        return DryRun(read_results(folder, plan), folder.path / "report.html")

    groups = running.device_groups(devices_per_run)
    plan = running.bind(folder, plan, load, edited_code)
    changes = list_changes(choices, plan, load(plan.tasks[0][0].config.data))
    plan = dataclasses.replace(plan, changes=list(changes))
    results = read_results(folder, plan)
    trials, tasks = running.pending(results.trials), running.pending(results.decided)
    running.check([*trials, *tasks], load)
    if executor:
        cluster.check_jobs(folder, [*trials, *tasks])
    folder.save(plan)
    console: cluster.Console = SweepConsole if progress else running.SweepProgress

    def carry_out(tasks: Sequence[PlannedRun], planned: str) -> None:
        say(f"{plan.study.title}: {planned}, {len(tasks)} to do.")
        if executor is None:
            with contextlib.closing(console(len(tasks))) as shown:
                running.run_tasks(folder, tasks, load, shown, groups)
        elif executor == "local":
            cluster.run_locally(folder, tasks, resources, console)
        elif tasks:
            cluster.submit(folder, tasks, resources, SweepConsole)  # its progress is the job's log

    if trials:
        carry_out(trials, count(len(results.trials), "candidate"))
        if executor != "slurm":
            tasks = running.pending(read_results(folder, plan).decided)
    carry_out(tasks, count(len(results.outcomes), "run"))
    if trials and executor == "slurm":
        say("Once the candidates are done, the same command submits the winners.")
    report = write_results(folder)
    return Sweep(read_results(folder, plan), report)


def _optax(given: Any) -> Any:
    found = None if given is None else find_optimizer(given)
    require(
        isinstance(found, OptaxOptimizer | None), "Set the recipe's optimiser with `overrides`."
    )
    return given if isinstance(given, str) else found  # a job finds it by its name
