"""Measures robust accuracy on the test images. The same command again resumes, or reads the result.

python -m experiments.evaluate --workdir=runs/fgsm
python -m experiments.evaluate --workdir=runs/fgsm --examples=1000 --attacks=pgd_20,autoattack
python -m experiments.evaluate --workdir=runs/fgsm --norm=l2 --epsilon=0.25,0.5,1
python -m experiments.evaluate --torch=my_net.py:model --data=cifar10 --epsilon=8/255
python -m experiments.evaluate --weights=model.pt --model=preact_resnet18 --data=cifar10 \\
    --epsilon=8/255 --standardize
"""

import functools
import sys
from typing import Any

from absl import flags

from co_jax.errors import require
from co_jax.storage.files import local_path
from experiments import cli, evaluate_weights
from experiments.evaluate_console import Evaluated, carry_out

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
    f"{cli.ATTACKS} Unless given: fgsm, pgd_50_10, apgd_ce, apgd_t, and square on a sample of the "
    "survivors first.",
    FLAGS,
)
flags.DEFINE_integer("examples", None, "Only the first N test images.", 1, flag_values=FLAGS)
flags.DEFINE_integer("batch_size", None, "Images per pass, over all devices.", 1, flag_values=FLAGS)
flags.DEFINE_list(
    "epsilon",
    None,
    "The radius, as 8/255 or 0.3; the run's unless given. Several, with commas, make a curve.",
    FLAGS,
)
cli.define_norm(FLAGS, "the run's, or else linf,")
flags.DEFINE_string(
    "transfer_from",
    None,
    "Adds a transfer attack from RUN, RUN:CHECKPOINT, a weight file of the same kind of model, "
    "or a PyTorch file.py:model.",
    FLAGS,
)
flags.DEFINE_string(
    "save_images",
    None,
    "An .npz for the `images` that broke the model, and their `indices`.",
    FLAGS,
)
flags.DEFINE_string(
    "pgd_step", None, "PGD's step in multiples of the radius; the run's, or else 0.25.", FLAGS
)
flags.DEFINE_integer(
    "seed", 0, "Decides the attacks' random draws; 0 unless given.", flag_values=FLAGS
)
cli.define_search_precision(FLAGS, "the run's, or else auto")
flags.DEFINE_bool("json", False, "Print one JSON line per checkpoint and radius.", FLAGS)
flags.DEFINE_string(
    "results",
    None,
    "The folder for results and progress; RUN/evaluations unless given. Without a run, nothing "
    "is saved without it.",
    FLAGS,
)
cli.define_run_flags(FLAGS)
cli.define_image_size(FLAGS)
FLAGS["data"].help += " Test images alone, in an .npz, will do."
FLAGS["model"].help += " With --weights, a built-in model's name."
evaluate_weights.define_flags(FLAGS)


def read_options(given: flags.FlagValues) -> dict[str, Any]:
    """The evaluation's settings, but for the radius and the norm."""
    from co_jax.options.user_searches import find_attacks

    options = {name: given[name].value for name in ("examples", "batch_size", "seed")}
    options |= {"attacks": find_attacks(given.attacks), "keep_images": bool(given.save_images)}
    if given.pgd_step is not None:
        options["pgd_step"] = cli.read_number("pgd_step", given.pgd_step)
    if given.search_precision is not None:
        options["search_precision"] = given.search_precision
    if given.results is not None:
        options["folder"] = local_path(given.results)
    return options


def read_radii(
    given: flags.FlagValues, options: dict[str, Any], norm: str, default: float = 0
) -> list[float]:
    """With these, all the settings are checked before any data is read."""
    from co_jax.evaluation.inputs import checked_settings
    from co_jax.radii import parse_epsilon

    radii = sorted({*map(parse_epsilon, given.epsilon or ())}) or [default]
    for radius in radii:
        how = options["attacks"], options.get("pgd_step", 1), given.seed, norm
        checked_settings(radius, *how, transfers=bool(given.transfer_from))
    return radii


def evaluate_run(given: flags.FlagValues, options: dict[str, Any]) -> None:
    from co_jax.evaluation.inputs import check_radii
    from co_jax.runs.evaluations import Origin, evaluate_checkpoint, origin_of, threat_of
    from co_jax.runs.models import find_source
    from co_jax.runs.notes import notes_on, verdict_on

    checkpoints = ["best", "final"] if given.checkpoint is None else [given.checkpoint]
    run = cli.open_run(given, given.workdir).snapshot(*checkpoints)
    own_radius, norm = threat_of(run, 0 if given.epsilon else None, given.norm)
    radii = read_radii(given, options, norm, own_radius)
    names_by_weights: dict[Origin, list[str]] = {}
    for name in checkpoints:
        names_by_weights.setdefault(origin_of(run, name), []).append(name)
    module = run.network().module  # refuses missing or edited code before the data is read
    check_radii(radii, norm, run.data.image_shape)
    dataset, outcome = run.test_data(given.data), run.summary()["outcome"]
    if given.transfer_from:
        shape = run.data.image_shape
        options["transfer_from"] = find_source(given.transfer_from, shape, module, dataset)

    def evaluated(origin: Origin, names: list[str]) -> Evaluated:
        notes = [*notes_on(run, with_best="best" in names)]
        notes += ["These are the averaged weights."] if origin.averaged else []
        if dataset.digest != run.data.digest:
            notes.append(f"The images are those of {given.data}, which may not be the run's own.")
        if outcome not in ("robust", None):
            notes.append(f"The monitor's verdict on the run: {verdict_on(run)}")
        saved = functools.partial(evaluate_checkpoint, run, names[0], dataset=dataset, norm=norm)
        return Evaluated(
            names, lambda **more: saved(**options, **more).result, notes, origin.epoch, outcome
        )

    models = [evaluated(*each) for each in names_by_weights.items()]
    carry_out(given, models, radii, norm, options.get("folder", run.path))


def check_flags(given: flags.FlagValues) -> None:
    require(
        sum(map(bool, [given.workdir, given.weights, given.torch])) == 1,
        "Give one of --workdir=RUN, --weights=FILE and --torch=file.py:model.",
    )
    require(
        given.save_images is None or given.save_images.endswith(".npz"),
        "--save_images names a file that ends in .npz.",
    )
    require(not (given.workdir and given.image_size), "A run knows its --image_size. Leave it out.")
    if not given.weights:
        for name in evaluate_weights.ONLY_FOR_WEIGHTS:
            cure = "A run knows its model" if given.workdir else "Put that inside the module"
            require(not given[name].value, f"--{name} goes with --weights. {cure}.")
    if not given.workdir:
        evaluate_weights.check_flags(given)


def main(given: flags.FlagValues) -> None:
    check_flags(given)

    from co_jax import devices
    from co_jax.runs.models import make_room_for_torch

    make_room_for_torch(given.torch, given.transfer_from)
    devices.configure()
    options = read_options(given)
    if given.workdir:
        evaluate_run(given, options)
    else:
        options["norm"] = given.norm or "linf"
        evaluate_weights.main(given, options, read_radii(given, options, options["norm"]))


if __name__ == "__main__":
    sys.exit(cli.run(main, FLAGS, __doc__))
