"""Trains, evaluates and reports a grid of runs. The same command again goes on where it stopped.

python -m experiments.sweep --study=table3 --workdir=runs/paper
python -m experiments.sweep --study=table4 --data=digits --model=mnist_cnn --epochs=3 --seeds=1
python -m experiments.sweep --recipe=demo --methods=fgsm,rs_fgsm --epsilons=0.1,0.2 --seeds=3 \\
    --vary=method.attack.step=0.5,1
python -m experiments.sweep --recipe=mnist --methods=Ours=idea.py:method,fgsm,n_fgsm --seeds=3
python -m experiments.sweep --study=examples/my_study.py:study --workdir=gs://BUCKET/paper
python -m experiments.sweep --study=table4 --executor=slurm --partition=gpu --minutes=240
"""

import sys
from typing import Any

from absl import flags

import co_jax
from co_jax.errors import require
from experiments import cli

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
flags.DEFINE_multi_string(
    "tune",
    [],
    "Written as --vary. Each row tries the values with the first seed, and only the best on the "
    "held-out images gets all seeds and is tested. Repeatable.",
    FLAGS,
)
flags.DEFINE_string("seeds", None, "How many, from 0; or which, with commas: 3,4 or 3,", FLAGS)
cli.define_training_choices(FLAGS)
flags.DEFINE_string("fork", None, "RUN:EPOCH, from which every run goes on.", FLAGS)
flags.DEFINE_integer("epochs", None, "Stretches the whole schedule.", 1, flag_values=FLAGS)
flags.DEFINE_integer("validation", None, "Training images to hold out.", 0, flag_values=FLAGS)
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


def read_arguments(given: flags.FlagValues) -> dict[str, Any]:
    """Those of `co_jax.sweep`, from the flags that were given."""
    names = {"set": "overrides", "measurement": "measurements"}
    flagged = (given[name] for name in given)
    arguments = {names.get(flag.name, flag.name): flag.value for flag in flagged if flag.present}
    return arguments | ({} if given.seeds is None else {"seeds": read_seeds(given.seeds)})


def main(given: flags.FlagValues) -> int:
    import jax

    from co_jax import devices
    from co_jax.studies.choosing import find_study
    from co_jax.studies.sweeping import DryRun

    devices.configure()
    if given.executor:
        jax.config.update("jax_platforms", "cpu")  # this process only checks; jobs need the GPUs
    workdir = given.workdir or f"runs/{given.name or find_study(given.study).name}"
    arguments: dict[str, Any] = read_arguments(given) | {"workdir": workdir}
    result = co_jax.sweep(**arguments)
    if isinstance(result, DryRun):
        cli.show(result)
        cli.say(result.summary)
        return 0
    cli.show(f"{result}\nThe report is {result.report}")
    return int(bool(result.failures))


if __name__ == "__main__":
    sys.exit(cli.run(main, FLAGS, __doc__))
