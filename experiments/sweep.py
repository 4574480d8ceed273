"""Trains, evaluates and reports a grid of runs. The same command again goes on where it stopped.

python -m experiments.sweep --study=table3 --workdir=runs/paper
python -m experiments.sweep --study=table4 --data=digits --model=mnist_cnn --epochs=3 --seeds=1
python -m experiments.sweep --recipe=demo --methods=fgsm,rs_fgsm --epsilons=0.1,0.2 --seeds=3 \\
    --vary=method.attack.step=0.5,1
python -m experiments.sweep --study=table4 --executor=slurm --partition=gpu --minutes=240
"""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import TYPE_CHECKING, Any

from absl import flags

from co_jax.errors import choose, require
from experiments import cli

if TYPE_CHECKING:
    from co_jax.studies.cluster import Resources
    from co_jax.studies.folder import Folder
    from co_jax.studies.plan import Choices, Plan, PlannedRun
    from co_jax.studies.running import Load
    from co_jax.studies.study import Study

FLAGS = flags.FlagValues()
flags.DEFINE_string(
    "study",
    None,
    "table1, table2, table3, table4, radius_sweep, step_sweep, magnitude, span, diversity, "
    "noise_ablation, geometry, leaderboard or guard. Without it, --methods makes your own grid.",
    FLAGS,
)
flags.DEFINE_string(
    "workdir", None, "runs/NAME unless given. Studies in one folder share their runs.", FLAGS
)
flags.DEFINE_string("name", None, "Its name in the folder; the study's, or else grid.", FLAGS)
flags.DEFINE_list("methods", None, "Your grid's methods, or the study's rows to keep.", FLAGS)
flags.DEFINE_list("epsilons", None, "Likewise radii, as 8/255,16/255.", FLAGS)
flags.DEFINE_multi_string(
    "vary", [], "a.b=1,2,3 gives your grid a row for each value. Repeatable.", FLAGS
)
flags.DEFINE_string("seeds", None, "How many, from 0; or which, with commas: 3,4 or 3,", FLAGS)
flags.DEFINE_string("recipe", None, "piecewise, cyclic, averaged, mnist or demo.", FLAGS)
flags.DEFINE_string("data", None, "cifar10, cifar100, mnist, digits, tfds:NAME or a path.", FLAGS)
flags.DEFINE_string("model", None, "A built-in name, or module:attribute for your own.", FLAGS)
flags.DEFINE_integer("epochs", None, "Stretches the whole schedule.", 1, flag_values=FLAGS)
flags.DEFINE_float("epsilon_scale", None, "Multiplies every radius.", flag_values=FLAGS)
flags.DEFINE_multi_string("set", [], "a.b=value sets a field in every run. Repeatable.", FLAGS)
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
    "given, runs take turns in this process, which is the fastest on one machine.",
    FLAGS,
)
flags.DEFINE_integer(
    "minutes", 240, "With --executor: a job's limit, at which it is requeued.", 1, flag_values=FLAGS
)
flags.DEFINE_integer("gpus", 1, "With --executor: GPUs per run, or 0.", 0, flag_values=FLAGS)
flags.DEFINE_string("partition", None, "With Slurm: the partition.", FLAGS)
flags.DEFINE_integer("cpus", 4, "With Slurm: cores per run.", 1, flag_values=FLAGS)
flags.DEFINE_integer("memory_gb", 16, "With Slurm: memory per run.", 1, flag_values=FLAGS)
flags.DEFINE_integer("parallel", 64, "With Slurm: the most runs at once.", 1, flag_values=FLAGS)
flags.DEFINE_multi_string(
    "sbatch", [], "With Slurm: any option, as account=lab. Repeatable.", FLAGS
)

SLURM_FLAGS = ("minutes", "gpus", "partition", "cpus", "memory_gb", "parallel", "sbatch")
EXECUTORS = {"slurm": SLURM_FLAGS, "local": SLURM_FLAGS[:2]}


def read_seeds(text: str) -> list[int]:
    words = [word.strip() for word in text.removesuffix(",").split(",")]
    require(
        all(word.isdecimal() for word in words),
        f"Cannot read --seeds={text}. Give a count such as 5, or a list such as 0,3,4.",
    )
    if "," in text:
        return list(dict.fromkeys(map(int, words)))
    require(int(text) <= 1000, f"--seeds={text} is a count. For that one seed, add a comma.")
    return list(range(int(text))) or [0]


def read_study(given: flags.FlagValues) -> tuple[Study, Choices]:
    from co_jax._core.radii import parse_epsilon
    from co_jax.studies.catalogue import choose_study
    from co_jax.studies.plan import Choices

    epsilons = None if given.epsilons is None else list(map(parse_epsilon, given.epsilons))
    names = ("epsilon_scale", "recipe", "data", "model", "epochs", "norm", "examples", "attacks")
    precision = [f"search_precision={given.search_precision}"] if given.search_precision else []
    choices = Choices(
        **{name: given[name].value for name in names},
        seeds=None if given.seeds is None else read_seeds(given.seeds),
        methods=given.methods,
        epsilons=epsilons,
        measurements=given.measurement,
        overrides=[*["guard=true"] * bool(given.guard), *given.set, *precision],
    )
    return choose_study(given.study, given.name, given.vary, choices)


def list_runs(folder: Folder, plan: Plan) -> None:
    from co_jax._core.radii import format_epsilon
    from co_jax.studies.plan import count
    from co_jax.studies.results import read_outcome

    tasks = plan.unique_tasks
    for task in tasks:
        words = [task.method, f"epsilon={format_epsilon(task.epsilon)}", f"seed={task.seed}"]
        words += [f"epochs={task.epochs}", *task.overrides]
        print(f"{read_outcome(folder, task).state:10}  {' '.join(words)}  {folder.runs / task.run}")
    cli.say(f"{count(len(tasks), 'run')} with {tasks[0].model} on {tasks[0].data}.")


def read_resources(given: flags.FlagValues) -> Resources | None:
    allowed = () if given.executor is None else choose("executor", given.executor, EXECUTORS)
    for name in SLURM_FLAGS:
        require(name in allowed or not given[name].present, f"--{name} needs --executor=slurm.")
    if given.executor is None:
        return None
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
    executor: str | None,
    resources: Resources | None,
    folder: Folder,
    load: Load,
    tasks: list[PlannedRun],
) -> None:
    from co_jax.studies import cluster, running
    from co_jax.studies.console import SweepConsole

    if resources is None:
        with contextlib.closing(SweepConsole(len(tasks))) as console:
            running.run_tasks(folder, tasks, load, console)
    elif executor == "local":
        cluster.run_locally(folder, tasks, resources, SweepConsole)
    elif tasks:
        new, queued = cluster.submit(folder, tasks, resources, SweepConsole)
        for run, job in new.items():
            cli.say(f"Job {job}: {run}")
        cli.say(
            f"Submitted {len(new)}; {len(queued)} queued or running already. Logs go to "
            f"{folder.jobs / 'logs'}. For the results so far, run experiments.report on this "
            "folder. The same command again submits only runs that are neither done nor queued."
        )


def main(given: flags.FlagValues) -> int:
    from co_jax import devices

    devices.configure()

    from co_jax.studies import running
    from co_jax.studies.folder import Folder
    from co_jax.studies.plan import make_plan
    from co_jax.studies.sweeping import carry_out

    resources, load = read_resources(given), running.loader()
    study, choices = read_study(given)
    plan = make_plan(study, choices)
    folder = Folder.at(given.workdir or f"runs/{plan.study.name}")
    folder.check()
    if given.dry_run:  # with no runs to compare, it needs no data
        has_runs = folder.runs.exists()
        list_runs(folder, running.bind(folder, plan, load, given.edited_code) if has_runs else plan)
        return 0
    execute = functools.partial(dispatch, given.executor, resources, folder, load)
    origin = (study, choices) if given.study else None
    result = carry_out(folder, plan, execute, load, given.edited_code, origin)
    print(f"{result}\nThe report is {result.report}")
    return int(bool(result.failures))


if __name__ == "__main__":
    sys.exit(cli.run(main, FLAGS, __doc__))
