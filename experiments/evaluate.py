"""Measures robust accuracy on the test images. The same command again resumes, or reads the result.

python -m experiments.evaluate --workdir=runs/fgsm
python -m experiments.evaluate --workdir=runs/fgsm --examples=1000 --attacks=pgd_20,autoattack
python -m experiments.evaluate --workdir=runs/fgsm --norm=l2 --epsilon=0.25,0.5,1
python -m experiments.evaluate --torch=my_net.py:model --data=cifar10 --epsilon=8/255
python -m experiments.evaluate --weights=model.pt --model=preact_resnet18 --data=cifar10 \\
    --epsilon=8/255 --standardize
"""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from co_jax.errors import require
from co_jax.storage.files import local_path
from experiments import cli

if TYPE_CHECKING:
    from co_jax.evaluation.curve import Curve

FLAGS = flags.FlagValues()
flags.DEFINE_string("workdir", None, "The run's folder.", FLAGS)
flags.DEFINE_string(
    "checkpoint",
    None,
    "best, final, averaged, onset or an epoch; best and final unless given.",
    FLAGS,
)
flags.DEFINE_string(
    "split", None, "validation takes the run's held-out images in place of the test images.", FLAGS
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
flags.DEFINE_string(
    "weights",
    None,
    "A PyTorch state dict (.safetensors, .pt, .pth, .ckpt, ...) or hf:OWNER/NAME, in place of a "
    "run. It needs --model, --data and --epsilon. If it holds several, --checkpoint names one.",
    FLAGS,
)
flags.DEFINE_string(
    "torch",
    None,
    "file.py:model is any PyTorch module that takes NCHW images in [0, 1], or a function that "
    "returns one, in place of a run. It needs --data and --epsilon.",
    FLAGS,
)
flags.DEFINE_bool(
    "standardize",
    None,
    "With --weights: the model expects input normalised by the training images' channel means "
    "and deviations. If no normalisation is given, the file and the data decide.",
    FLAGS,
)
flags.DEFINE_list("mean", None, "With --weights: the input's mean, as 0.49,0.48,0.45.", FLAGS)
flags.DEFINE_list("deviation", None, "With --mean: the standard deviation.", FLAGS)
flags.DEFINE_multi_string("set", [], "With --weights: a setting, as model.shortcut=raw.", FLAGS)


def read_arguments(given: flags.FlagValues) -> dict[str, Any]:
    """Those of `co_jax.evaluate`."""
    found = cli.arguments(given, without=["json"])
    found["epsilon"] = given.epsilon or None
    for name in found.keys() & {"mean", "deviation"}:
        found[name] = [cli.read_number(name, text) for text in found[name]]
    if "pgd_step" in found:
        found["pgd_step"] = cli.read_number("pgd_step", given.pgd_step)
    return found


def show(given: flags.FlagValues, curve: "Curve", names: list[str], about: dict[str, Any]) -> None:
    """`names` all stand for one model, whose `epoch` and `outcome` are in `about`."""
    results, notes = curve.evaluations, [cli.with_flags(given, note) for note in curve.notes]
    if given.json:
        for result in results:
            for name in names:
                print(json.dumps({"checkpoint": name, **about, **result.summary(), "notes": notes}))
        for text in [*(text for each in results for text in each.warnings.values()), *notes]:
            cli.say(text)
    else:
        print(" and ".join(names) + f" (epoch {about['epoch']})" * (about["epoch"] is not None))
        print(cli.with_flags(given, str(curve if len(results) > 1 else results[0])))
    sys.stdout.flush()


def check_figure(norm: str, folder: Path) -> None:
    from co_jax.plots.radii import chart_name
    from co_jax.plots.style import chart_paths
    from co_jax.storage.outputs import Outputs

    Outputs().check(chart_paths(chart_name(norm), folder), argument="results")


def save_figure(curves: Mapping[str, "Curve"], folder: Path) -> None:
    from co_jax.plots.radii import radius_chart
    from co_jax.plots.style import paper_style, save_chart

    summaries = {name: [e.summary() for e in curve.evaluations] for name, curve in curves.items()}
    with paper_style():
        save_chart(chart := radius_chart(summaries), folder)
    cli.say(f"The figure is {folder / chart.name}.png")


def evaluate(given: flags.FlagValues) -> None:
    import co_jax
    from co_jax.evaluation.curve import Curve
    from co_jax.runs.evaluations import names_by_weights

    arguments, run = read_arguments(given), None
    models, home, norm = [[given.torch or given.weights]], Path(), "linf"
    if given.workdir:
        names = ["best", "final"] if given.checkpoint is None else [given.checkpoint]
        run = cli.open_run(given, given.workdir).snapshot(*names)  # it may still be training
        models, home, norm = names_by_weights(run, names), run.path, run.settings["norm"]
        for name in ("workdir", "method", "model", "edited_code"):
            arguments.pop(name, None)
    require(
        len(models) == 1 or not given.save_images,
        "--save_images takes one model's images. Choose a --checkpoint, such as best.",
    )
    figures = (local_path(given.results) if given.results else home) / "figures"
    figures /= "validation" * (given.split == "validation")
    if is_curve := len({*(given.epsilon or ())}) > 1:
        check_figure(given.norm or norm, figures)
    curves = {}
    for names in models:
        about: dict[str, Any] = {"epoch": None, "outcome": None}
        if run:
            arguments["checkpoint"] = names[0]
            about = {"epoch": run.epoch_of(names[0]), "outcome": run.summary()["outcome"]}
            about |= {"split": given.split} if given.split else {}
        result = co_jax.evaluate(run, **arguments)
        curves[" and ".join(names)] = curve = result if given.epsilon else Curve([result])
        show(given, curve, names, about)
    if is_curve:
        save_figure(curves, figures)


def main(given: flags.FlagValues) -> None:
    require(
        sum(map(bool, [given.workdir, given.weights, given.torch])) == 1,
        "Give one of --workdir=RUN, --weights=FILE and --torch=file.py:model.",
    )

    from co_jax import devices
    from co_jax.runs.models import room_for_torch

    with room_for_torch(given.torch, given.transfer_from):
        devices.configure()
        evaluate(given)


if __name__ == "__main__":
    sys.exit(cli.run(main, FLAGS, __doc__))
