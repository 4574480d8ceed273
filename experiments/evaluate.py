"""Measures robust accuracy on the test images. The same command again resumes, or reads the result.

python -m experiments.evaluate --workdir=runs/fgsm
python -m experiments.evaluate --workdir=runs/fgsm --examples=1000 --attacks=fgsm,pgd_50_10 --json
python -m experiments.evaluate --weights=model.pt --model=preact_resnet18 --data=cifar10 \\
    --epsilon=8/255 --standardize
"""

from __future__ import annotations

import dataclasses
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from co_jax.errors import UserError, choose, require
from experiments import cli
from experiments.evaluate_console import progress_bar

if TYPE_CHECKING:
    from co_jax.data import Dataset
    from co_jax.evaluation.results import Evaluation
    from co_jax.network import Network
    from co_jax.runs.run import Run

FLAGS = flags.FlagValues()
flags.DEFINE_string("workdir", None, "The run's folder.", FLAGS)
flags.DEFINE_string(
    "checkpoint", None, "best, final, averaged or an epoch; best and final unless given.", FLAGS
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
flags.DEFINE_string(
    "weights",
    None,
    "A PyTorch state dict (.safetensors, .pt, .pth) in place of a run. It needs --model, --data "
    "and --epsilon.",
    FLAGS,
)
flags.DEFINE_bool(
    "standardize",
    False,
    "With --weights: the model expects input normalised by the training images' channel means "
    "and deviations.",
    FLAGS,
)
flags.DEFINE_list("mean", None, "With --weights: the input's mean, as 0.49,0.48,0.45.", FLAGS)
flags.DEFINE_list("deviation", None, "With --mean: the standard deviation.", FLAGS)
flags.DEFINE_multi_string("set", [], "With --weights: a setting, as model.width=16.", FLAGS)


def read_number(flag: str, text: str) -> float:
    from co_jax.settings import parse_number

    try:
        return parse_number(text)
    except ValueError:
        raise UserError(f"Cannot read {text!r} in --{flag}. Write it as 0.25 or 1/4.") from None


def read_options(given: flags.FlagValues) -> dict[str, Any]:
    """The evaluation's settings, checked before any data is read."""
    from co_jax.config import parse_epsilon
    from co_jax.evaluation.inputs import checked_settings

    names = ("attacks", "examples", "batch_size", "seed")
    options: dict[str, Any] = {name: given[name].value for name in names}
    if given.epsilon is not None:
        options["epsilon"] = parse_epsilon(given.epsilon)
    if given.pgd_step is not None:
        options["pgd_step"] = read_number("pgd_step", given.pgd_step)
    if given.search_precision is not None:
        options["search_precision"] = given.search_precision
    if given.results is not None:
        options["folder"] = Path(given.results).expanduser()
    checked_settings(0, given.attacks, options.get("pgd_step", 1), given.seed)
    return options


def show(
    given: flags.FlagValues,
    names: list[str],
    epoch: int | None,
    result: Evaluation,
    notes: list[str],
) -> None:
    if given.json:
        for name in names:
            print(
                json.dumps({"checkpoint": name, "epoch": epoch, **result.summary(), "notes": notes})
            )
        for text in [*result.warnings.values(), *notes]:
            cli.say(text)
    else:
        title = " and ".join(names) + ("" if epoch is None else f" (epoch {epoch})")
        print(title, result, *(f"  Note: {note}" for note in notes), sep="\n")
    sys.stdout.flush()


def notes_on(run: Run, names: list[str]) -> list[str]:
    summary, notes = run.summary(), []
    reached = f"epoch {summary['epoch']} of {run.settings['epochs']}"
    if summary["status"] == "unfinished":
        notes.append(f"The run is unfinished: it has reached {reached}.")
    if summary["status"] == "stopped_on_collapse":
        notes.append(f"The run was stopped on its collapse, at {reached}.")
    if "best" in names and summary["selected_on"] == "test":
        notes.append("The best epoch was chosen on test images, so its accuracy is optimistic.")
    if run.is_averaged(names[0]):
        notes.append("These are the averaged weights.")
    return notes


def evaluate_run(given: flags.FlagValues, options: dict[str, Any]) -> None:
    from co_jax.runs.evaluations import Origin, evaluate_checkpoint, origin_of
    from co_jax.runs.run import Run

    run = Run.open(given.workdir, given.method, given.model)
    names_by_weights: dict[Origin, list[str]] = {}
    for name in ["best", "final"] if given.checkpoint is None else [given.checkpoint]:
        names_by_weights.setdefault(origin_of(run, name), []).append(name)
    dataset = run.dataset(given.data)
    for names in names_by_weights.values():
        with progress_bar(" and ".join(names)) as on_progress:
            saved = evaluate_checkpoint(
                run, names[0], dataset=dataset, on_progress=on_progress, **options
            )
        show(given, names, saved.origin.epoch, saved.result, notes_on(run, names))


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    """What --set reaches."""

    model: Any


def stated_network(given: flags.FlagValues, module: Any, dataset: Dataset) -> Network:
    from co_jax.data.description import DataDescription

    data = DataDescription.of(dataset, given.standardize)
    if given.mean is not None:
        channels = data.image_shape[-1]
        mean = tuple(read_number("mean", text) for text in given.mean)
        deviation = tuple(read_number("deviation", text) for text in given.deviation)
        require(
            {len(mean), len(deviation)} <= {1, channels},
            f"Give --mean and --deviation one number each, or one per channel ({channels}).",
        )
        require(min(deviation) > 0, "--deviation must be positive, as images are divided by it.")
        require(
            max(mean + deviation) <= 1,
            "--mean and --deviation apply to pixels in [0, 1]. Divide them by 255.",
        )
        data = dataclasses.replace(data, mean=mean, deviation=deviation)
    return data.network(module)


def evaluate_weights(given: flags.FlagValues, options: dict[str, Any]) -> None:
    from co_jax import settings
    from co_jax.data import load_dataset
    from co_jax.interop import load_weights
    from co_jax.models import MODELS
    from co_jax.runs.evaluations import evaluate_on_test_images

    path = Path(given.weights).expanduser()
    require(path.is_file(), f"There is no file {path}. Check --weights.")
    module = settings.assign(ModelSettings(choose("model", given.model, MODELS)), given.set).model
    dataset = load_dataset(given.data)
    network = stated_network(given, module, dataset)
    classifier = load_weights(path, network, dataset.test_images.shape[1:])
    if given.results is None:
        cli.say("Nothing is saved. To keep the result and be able to resume, add --results=FOLDER.")
    with progress_bar(path.name) as on_progress:
        result = evaluate_on_test_images(classifier, dataset, on_progress=on_progress, **options)
    show(given, [given.weights], None, result, [normalisation_note(classifier.network)])


def normalisation_note(network: Network) -> str:
    """A wrong normalisation raises no error, so the result always states the one used."""
    if not any(network.mean) and set(network.deviation) == {1}:
        return (
            "The model was given raw pixels. If it expects otherwise, pass --standardize or --mean."
        )
    mean, deviation = (
        ",".join(f"{value:.4g}" for value in values) for values in (network.mean, network.deviation)
    )
    return f"The input was normalised by mean {mean} and deviation {deviation}."


def check_flags(given: flags.FlagValues) -> None:
    require(
        bool(given.workdir) != bool(given.weights), "Give either --workdir=RUN or --weights=FILE."
    )
    if given.workdir:
        for name in ("standardize", "mean", "deviation", "set"):
            require(not given[name].value, f"--{name} goes with --weights. A run knows its model.")
        return
    for name in ("checkpoint", "method"):
        require(given[name].value is None, f"--{name} goes with --workdir. Leave it out.")
    missing = [f"--{name}" for name in ("model", "data", "epsilon") if not given[name].value]
    require(not missing, f"--weights also needs {' and '.join(missing)}.")
    require(
        (given.mean is None) == (given.deviation is None), "Give --mean and --deviation together."
    )
    require(not (given.standardize and given.mean), "Give either --standardize or --mean.")


def main(given: flags.FlagValues) -> None:
    check_flags(given)

    from co_jax import devices

    devices.configure()
    (evaluate_run if given.workdir else evaluate_weights)(given, read_options(given))


if __name__ == "__main__":
    sys.exit(cli.run(main, FLAGS, __doc__))
