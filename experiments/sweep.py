"""Trains, evaluates and reports a grid of runs. The same command again goes on where it stopped.

python -m experiments.sweep --study=table3 --workdir=runs/paper
python -m experiments.sweep --study=table4 --data=digits --model=mnist_cnn --epochs=3 --seeds=1
python -m experiments.sweep --recipe=demo --methods=fgsm,rs_fgsm --epsilons=0.1,0.2 --seeds=3 \\
    --vary=method.attack.step=0.5,1
python -m experiments.sweep --recipe=mnist --methods=Ours=idea.py:method,fgsm,n_fgsm --seeds=3
python -m experiments.sweep --study=examples/my_study.py:study --workdir=gs://BUCKET/paper
python -m experiments.sweep --study=table4 --executor=slurm --partition=gpu --minutes=240
"""

from __future__ import annotations

import contextlib
import functools
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from co_jax.errors import choose, require
from experiments import cli

if TYPE_CHECKING:
    from co_jax.studies.choosing import Chosen
    from co_jax.studies.cluster import Resources
    from co_jax.studies.folder import Folder
    from co_jax.studies.plan import Plan, PlannedRun
    from co_jax.studies.running import Load

FLAGS = flags.FlagValues()
flags.DEFINE_string(
    "study",
    None,
    "table1, table2, table3, table4, radius_sweep, step_sweep, magnitude, span, diversity, "
    "noise_ablation, geometry, leaderboard, leaderboard_fastat, guard, or your own as "
    "file.py:study. Without it, --methods makes a grid.",
    FLAGS,
)
flags.DEFINE_string(
    "workdir",
    None,
    "A folder or address; runs/NAME unless given. Studies in one folder share their runs.",
    FLAGS,
)
flags.DEFINE_string("name", None, "Its name in the folder; the study's, or else grid.", FLAGS)
flags.DEFINE_string("title", None, "It opens the tables' captions.", FLAGS)
flags.DEFINE_list(
    "methods",
    None,
    "Your grid's methods, each as METHOD or LABEL=METHOD. With --study, its rows to keep, and any "
    "to add.",
    FLAGS,
)
flags.DEFINE_list("epsilons", None, "The radii, or the study's to keep, as 8/255,16/255.", FLAGS)
flags.DEFINE_multi_string(
    "vary",
    [],
    "a.b=1,2,3 gives a row for each value to the methods that have the field, and ROW:a.b=1,2 to "
    "one. model, data, recipe and weights vary too. Repeatable.",
    FLAGS,
)
flags.DEFINE_string("seeds", None, "How many, from 0; or which, with commas: 3,4 or 3,", FLAGS)
cli.define_training_choices(FLAGS)
flags.DEFINE_string("fork", None, "RUN:EPOCH, from which every run goes on.", FLAGS)
flags.DEFINE_integer("epochs", None, "Stretches the whole schedule.", 1, flag_values=FLAGS)
flags.DEFINE_float("epsilon_scale", None, "Multiplies every radius.", flag_values=FLAGS)
flags.DEFINE_multi_string(
    "set",
    [],
    "a.b=value sets a field in every run, and ROW:a.b=value in one row. Repeatable.",
    FLAGS,
)
flags.DEFINE_integer("examples", None, "Evaluate on the first N test images.", 1, flag_values=FLAGS)
flags.DEFINE_list(
    "attacks",
    None,
    f"{cli.ATTACKS} Unless given, the paper's studies use pgd_50_10 alone, and others the default "
    "worst case.",
    FLAGS,
)
cli.define_norm(FLAGS)
cli.define_guard(FLAGS)
cli.define_search_precision(FLAGS)
cli.define_measurement(FLAGS)
cli.define_edited_code(
    FLAGS, "retrain", text=" retrain trains those rows anew, beside the old runs."
)
flags.DEFINE_bool("dry_run", False, "List the runs, and stop.", FLAGS)
flags.DEFINE_string(
    "executor",
    None,
    "slurm submits a job per run and returns; local gives each a process on this machine. Unless "
    "given, this process spreads the runs over its accelerators, which is the fastest.",
    FLAGS,
)
flags.DEFINE_integer("devices_per_run", 1, "Without --executor: each run's.", 1, flag_values=FLAGS)
flags.DEFINE_integer(
    "minutes", 240, "With --executor: a job's limit, at which it is requeued.", 1, flag_values=FLAGS
)
flags.DEFINE_integer("gpus", 1, "With --executor: GPUs per run, or 0.", 0, flag_values=FLAGS)
flags.DEFINE_string("partition", None, "With Slurm: the partition.", FLAGS)
flags.DEFINE_integer("cpus", 4, "With Slurm: cores per run.", 1, flag_values=FLAGS)
flags.DEFINE_integer("memory_gb", 16, "With Slurm: memory per run.", 1, flag_values=FLAGS)
flags.DEFINE_integer("parallel", 64, "With Slurm: the most runs at once.", 1, flag_values=FLAGS)
flags.DEFINE_multi_string(
    "sbatch", [], "With Slurm: any option, as account=lab or exclusive. Repeatable.", FLAGS
)

SLURM_FLAGS = ("minutes", "gpus", "partition", "cpus", "memory_gb", "parallel", "sbatch")
EXECUTORS = {"slurm": SLURM_FLAGS, "local": SLURM_FLAGS[:2]}


def read_seeds(text: str) -> list[int]:
    from co_jax.studies.study import MOST_RUNS

    words = [word.strip() for word in text.removesuffix(",").split(",")]
    require(
        all(word.isdecimal() for word in words),
        f"Cannot read --seeds={text}. Give a count such as 5, or a list such as 0,3,4.",
    )
    if "," in text:
        return list(dict.fromkeys(map(int, words)))
    require(
        int(text) <= MOST_RUNS,
        f"--seeds={text} is a count, and a sweep has at most {MOST_RUNS:,} runs. For that one "
        "seed, add a comma.",
    )
    return list(range(int(text))) or [0]


def read_method(text: str) -> tuple[str, str | None]:
    """The method, and any label. A path may hold an equals sign too."""
    label, equals, method = text.strip().rpartition("=")
    is_path = Path(text.rpartition(":")[0]).is_file()
    return (method.strip(), label.strip()) if equals and not is_path else (text.strip(), None)


def read_study(given: flags.FlagValues) -> Chosen:
    from co_jax.radii import parse_epsilon
    from co_jax.studies.choosing import Named, choose_study
    from co_jax.studies.own import Names
    from co_jax.studies.plan import Choices

    epsilons = None if given.epsilons is None else list(map(parse_epsilon, given.epsilons))
    names = ("epsilon_scale", "recipe", "data", "model", "epochs", "norm", "examples", "attacks")
    settings = (name for name in ("search_precision", "image_size") if given[name].value)
    flagged = [f"{name}={given[name].value}" for name in settings]
    methods = (
        None if given.methods is None else [Named(*read_method(each)) for each in given.methods]
    )
    choices = Choices(
        **{name: given[name].value for name in (*names, "weights", "fork")},
        seeds=None if given.seeds is None else read_seeds(given.seeds),
        epsilons=epsilons,
        measurements=given.measurement,
        overrides=[*["guard=true"] * bool(given.guard), *given.set, *flagged],
    )
    return choose_study(
        given.study, methods, given.vary, choices, Names(), name=given.name, title=given.title
    )


def list_runs(folder: Folder, plan: Plan) -> None:
    from co_jax.radii import format_epsilon
    from co_jax.studies.plan import count
    from co_jax.studies.results import read_outcome
    from co_jax.studies.study import CHOSEN_BY_NAME

    tasks = plan.unique_tasks
    chosen = {n: dict.fromkeys(getattr(task, n) for task in tasks) for n in CHOSEN_BY_NAME}
    for task in tasks:
        words = [task.method, f"epsilon={format_epsilon(task.epsilon)}", f"seed={task.seed}"]
        words += [f"epochs={task.epochs}", *task.overrides]
        words += [f"{name}={getattr(task, name)}" for name, each in chosen.items() if len(each) > 1]
        cli.show(
            f"{read_outcome(folder, task).state:10}  {' '.join(words)}  {folder.runs / task.run}"
        )
    models, data = (" and ".join(chosen[name]) for name in ("model", "data"))
    cli.say(f"{count(len(tasks), 'run')} with {models} on {data}.")


def read_resources(given: flags.FlagValues) -> Resources | None:
    allowed = () if given.executor is None else choose("executor", given.executor, EXECUTORS)
    for name in SLURM_FLAGS:
        require(name in allowed or not given[name].present, f"--{name} needs --executor=slurm.")
    if given.executor is None:
        return None
    require(not given["devices_per_run"].present, "With --executor, give --gpus in its place.")
    import jax

    from co_jax.studies import cluster

    jax.config.update("jax_platforms", "cpu")  # this process only checks; the jobs need the GPUs
    if given.executor == "slurm" and not given.dry_run:
        cluster.check_slurm()
    require((given.partition or "").isprintable(), "--partition must be a partition's name.")
    values: dict[str, Any] = {name: given[name].value for name in SLURM_FLAGS}
    values["sbatch"] = cluster.read_sbatch_options(given.sbatch)
    return cluster.Resources(**values)


def dispatch(
    given: flags.FlagValues,
    resources: Resources | None,
    folder: Folder,
    load: Load,
    tasks: list[PlannedRun],
) -> None:
    from co_jax.studies import cluster, parallel
    from co_jax.studies.console import SweepConsole

    if resources is None:
        with contextlib.closing(SweepConsole(len(tasks))) as console:
            parallel.run_in_lanes(
                folder, tasks, load, console, parallel.lanes_of(given.devices_per_run)
            )
    elif given.executor == "local":
        cluster.run_locally(folder, tasks, resources, SweepConsole)
    elif tasks:
        new, queued = cluster.submit(folder, tasks, resources, SweepConsole)
        for run, job in new.items():
            cli.say(f"Job {job}: {run}")
        cli.say(
            f"Submitted {len(new)}; {len(queued)} queued or running already. Logs go to "
            f"{folder.submissions / 'logs'}. For the results so far, run experiments.report on the "
            "sweep. The same command again submits only runs that are neither done nor queued."
        )


def main(given: flags.FlagValues) -> int:
    from co_jax import devices

    devices.configure()

    from co_jax.studies import parallel, running
    from co_jax.studies.folder import Folder
    from co_jax.studies.plan import make_plan
    from co_jax.studies.sweeping import carry_out

    resources, load = read_resources(given), running.loader()
    chosen = read_study(given)
    plan = make_plan(chosen.study, chosen.choices)
    folder = Folder.at(given.workdir or f"runs/{plan.study.name}")
    folder.check()
    if given.dry_run:
        # With no runs to compare and no weights to fit, it needs no data.
        if folder.runs.exists() or any(task.weights for task in plan.unique_tasks):
            plan = running.bind(folder, plan, load, given.edited_code)
        list_runs(folder, plan)
        return 0
    parallel.lanes_of(given.devices_per_run)  # a wrong number is refused before the data is read
    execute = functools.partial(dispatch, given, resources, folder, load)
    result = carry_out(folder, plan, execute, load, given.edited_code, chosen)
    cli.show(f"{result}\nThe report is {result.report}")
    return int(bool(result.failures))


if __name__ == "__main__":
    sys.exit(cli.run(main, FLAGS, __doc__))
