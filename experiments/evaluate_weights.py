"""`experiments.evaluate --weights`: a model that was trained elsewhere."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from co_jax.errors import choose, require
from experiments import cli
from experiments.evaluate_console import progress_bar, show

if TYPE_CHECKING:
    from co_jax.data import Dataset
    from co_jax.network import Network

ONLY_FOR_WEIGHTS = ("standardize", "mean", "deviation", "set")


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "weights",
        None,
        "A PyTorch state dict (.safetensors, .pt, .pth) in place of a run. It needs --model, "
        "--data and --epsilon.",
        values,
    )
    flags.DEFINE_bool(
        "standardize",
        False,
        "With --weights: the model expects input normalised by the training images' channel means "
        "and deviations.",
        values,
    )
    flags.DEFINE_list("mean", None, "With --weights: the input's mean, as 0.49,0.48,0.45.", values)
    flags.DEFINE_list("deviation", None, "With --mean: the standard deviation.", values)
    flags.DEFINE_multi_string("set", [], "With --weights: a setting, as model.width=16.", values)


def check_flags(given: flags.FlagValues) -> None:
    for name in ("checkpoint", "method"):
        require(given[name].value is None, f"--{name} goes with --workdir. Leave it out.")
    missing = [f"--{name}" for name in ("model", "data", "epsilon") if not given[name].value]
    require(not missing, f"--weights also needs {' and '.join(missing)}.")
    require(
        (given.mean is None) == (given.deviation is None), "Give --mean and --deviation together."
    )
    require(not (given.standardize and given.mean), "Give either --standardize or --mean.")


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    """What --set reaches."""

    model: Any


def stated_network(given: flags.FlagValues, module: Any, dataset: Dataset) -> Network:
    from co_jax.data.description import DataDescription

    data = DataDescription.of(dataset, given.standardize)
    if given.mean is not None:
        channels = data.image_shape[-1]
        mean = tuple(cli.read_number("mean", text) for text in given.mean)
        deviation = tuple(cli.read_number("deviation", text) for text in given.deviation)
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


def main(given: flags.FlagValues, options: dict[str, Any]) -> None:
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
