"""Measures robust accuracy on the test images. The same command again resumes, or reads the result.

python -m experiments.evaluate --workdir=runs/fgsm
python -m experiments.evaluate --workdir=runs/fgsm --examples=1000 --attacks=fgsm,pgd_50_10 --json
python -m experiments.evaluate --weights=model.pt --model=preact_resnet18 --data=cifar10 \\
    --epsilon=8/255 --standardize
"""

import sys
from typing import Any

from absl import flags

from co_jax._core.files import local_path
from co_jax.errors import require
from experiments import cli, evaluate_weights
from experiments.evaluate_console import show

FLAGS = flags.FlagValues()
flags.DEFINE_string("workdir", None, "The run's folder.", FLAGS)
flags.DEFINE_string(
    "checkpoint",
    None,
    "best, final, averaged, onset or an epoch; best and final unless given.",
    FLAGS,
)
flags.DEFINE_list(
    "attacks",
    None,
    "Any of fgsm, pgd_50_10, apgd_ce, apgd_t and square, with commas. Unless given, all, with "
    "Square on a sample of the survivors first.",
    FLAGS,
)
flags.DEFINE_integer("examples", None, "Only the first N test images.", 1, flag_values=FLAGS)
flags.DEFINE_integer("batch_size", None, "Images per pass, over all devices.", 1, flag_values=FLAGS)
flags.DEFINE_string("epsilon", None, "The radius, as 8/255 or 0.3; the run's unless given.", FLAGS)
flags.DEFINE_string(
    "pgd_step", None, "PGD's step in multiples of the radius; the run's, or else 0.25.", FLAGS
)
flags.DEFINE_integer(
    "seed", 0, "Decides the attacks' random draws; 0 unless given.", flag_values=FLAGS
)
cli.define_search_precision(FLAGS, "the run's, or else auto")
flags.DEFINE_bool("json", False, "Print one JSON line per checkpoint.", FLAGS)
flags.DEFINE_string(
    "results",
    None,
    "The folder for results and progress; RUN/evaluations unless given. With --weights, nothing "
    "is saved without it.",
    FLAGS,
)
cli.define_run_flags(FLAGS)
FLAGS["data"].help += " With --weights, the data to evaluate on."
FLAGS["model"].help += " With --weights, a built-in model's name."
evaluate_weights.define_flags(FLAGS)


def read_options(given: flags.FlagValues) -> dict[str, Any]:
    """The evaluation's settings, checked before any data is read."""
    from co_jax._core.radii import parse_epsilon
    from co_jax.evaluation.inputs import checked_settings

    names = ("attacks", "examples", "batch_size", "seed")
    options: dict[str, Any] = {name: given[name].value for name in names}
    if given.epsilon is not None:
        options["epsilon"] = parse_epsilon(given.epsilon)
    if given.pgd_step is not None:
        options["pgd_step"] = cli.read_number("pgd_step", given.pgd_step)
    if given.search_precision is not None:
        options["search_precision"] = given.search_precision
    if given.results is not None:
        options["folder"] = local_path(given.results)
    checked_settings(0, given.attacks, options.get("pgd_step", 1), given.seed)
    return options


def evaluate_run(given: flags.FlagValues, options: dict[str, Any]) -> None:
    from co_jax.evaluation.console import progress_bar
    from co_jax.runs.evaluations import Origin, evaluate_checkpoint, origin_of
    from co_jax.runs.notes import notes_on, verdict_on

    checkpoints = ["best", "final"] if given.checkpoint is None else [given.checkpoint]
    run = cli.open_run(given, given.workdir).snapshot(*checkpoints)
    names_by_weights: dict[Origin, list[str]] = {}
    for name in checkpoints:
        names_by_weights.setdefault(origin_of(run, name), []).append(name)
    run.network()  # refuses missing or edited code before the data is read
    dataset, summary = run.dataset(given.data), run.summary()
    for origin, names in names_by_weights.items():
        with progress_bar(" and ".join(names)) as on_progress:
            saved = evaluate_checkpoint(
                run, names[0], dataset=dataset, on_progress=on_progress, **options
            )
        notes = [*notes_on(run, with_best="best" in names)]
        notes += ["These are the averaged weights."] if origin.averaged else []
        if summary["outcome"] not in ("robust", None):
            notes.append(f"The monitor's verdict on the run: {verdict_on(run)}")
        show(given, names, origin.epoch, saved.result, notes, summary["outcome"])


def check_flags(given: flags.FlagValues) -> None:
    require(
        bool(given.workdir) != bool(given.weights), "Give either --workdir=RUN or --weights=FILE."
    )
    if given.workdir:
        for name in evaluate_weights.ONLY_FOR_WEIGHTS:
            require(not given[name].value, f"--{name} goes with --weights. A run knows its model.")
        return
    evaluate_weights.check_flags(given)


def main(given: flags.FlagValues) -> None:
    check_flags(given)

    from co_jax import devices

    devices.configure()
    (evaluate_run if given.workdir else evaluate_weights.main)(given, read_options(given))


if __name__ == "__main__":
    sys.exit(cli.run(main, FLAGS, __doc__))
