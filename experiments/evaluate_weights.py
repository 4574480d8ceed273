"""`experiments.evaluate --weights` and `--torch`: a model that was trained elsewhere."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from co_jax.errors import UserError, choose, require
from experiments import cli
from experiments.evaluate_console import Evaluated, carry_out

if TYPE_CHECKING:
    import numpy as np

    from co_jax.data import Dataset
    from co_jax.network import Network, TrainedClassifier
    from co_jax.runs.models import Model

ONLY_FOR_WEIGHTS = ("standardize", "mean", "deviation", "set")
# By what a file can leave open, the flags that answer.
CURES = {
    "checkpoint": "Choose one with --checkpoint=NAME.",
    "normalisation": (
        "Pass --standardize, or --mean and --deviation (--mean=0 --deviation=1 for raw pixels)."
    ),
    "shortcut": "Pass --set=model.shortcut=activated or --set=model.shortcut=raw.",
}


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "weights",
        None,
        "A PyTorch state dict (.safetensors, .pt, .pth, .ckpt, ...) or hf:OWNER/NAME, in place of "
        "a run. It needs --model, --data and --epsilon. If it holds several, --checkpoint names "
        "one.",
        values,
    )
    flags.DEFINE_string(
        "torch",
        None,
        "file.py:model is any PyTorch module that takes NCHW images in [0, 1], or a function that "
        "returns one, in place of a run. It needs --data and --epsilon.",
        values,
    )
    flags.DEFINE_bool(
        "standardize",
        False,
        "With --weights: the model expects input normalised by the training images' channel means "
        "and deviations. If no normalisation is given, the file and the data decide.",
        values,
    )
    flags.DEFINE_list("mean", None, "With --weights: the input's mean, as 0.49,0.48,0.45.", values)
    flags.DEFINE_list("deviation", None, "With --mean: the standard deviation.", values)
    flags.DEFINE_multi_string(
        "set", [], "With --weights: a setting, as model.shortcut=raw.", values
    )


def check_flags(given: flags.FlagValues) -> None:
    require(given.method is None, "--method goes with --workdir. Leave it out.")
    flag, *needed = ("torch",) if given.torch else ("weights", "model")
    missing = [f"--{name}" for name in (*needed, "data", "epsilon") if not given[name].value]
    require(not missing, f"--{flag} also needs {' and '.join(missing)}.")
    if given.torch:
        require(given.checkpoint is None, "A module has no --checkpoint. Leave it out.")
        require(given.transfer_from or not given.model, "--torch is the model. Leave --model out.")
    require(
        (given.mean is None) == (given.deviation is None), "Give --mean and --deviation together."
    )
    require(not (given.standardize and given.mean), "Give either --standardize or --mean.")


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    """What --set reaches."""

    model: Any


def stated_network(given: flags.FlagValues, module: Any, dataset: Dataset) -> Network:
    from co_jax.data.batches import channel_statistics
    from co_jax.network import Network

    if given.standardize:
        require(
            len(dataset.train_images),
            "--standardize needs training images, and the data has none. "
            "Pass --mean and --deviation.",
        )
        return Network(module, *channel_statistics(dataset.train_images))
    if given.mean is None:
        return Network(module)
    channels = dataset.test_images.shape[-1]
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
    return Network(module, mean, deviation)


def load(
    given: flags.FlagValues, module: Any, dataset: Dataset
) -> tuple[TrainedClassifier, list[str]]:
    """The classifier, and notes on what the flags left to the file and the data."""
    from co_jax import settings
    from co_jax.interop import load_weights
    from co_jax.interop.undecided import Undecided

    network = stated_network(given, module, dataset)
    stated = [settings.path_of(assignment).removeprefix("model.") for assignment in given.set]
    if given["standardize"].present or given.mean is not None:
        stated.append("normalisation")
    if len(dataset.train_labels):  # test images alone may lack some classes
        network = network.with_fields(num_classes=dataset.num_classes)
        stated.append("num_classes")
    notes: list[str] = []
    try:
        classifier = load_weights(
            given.weights,
            network,
            dataset.test_images.shape[1:],
            data=dataset,
            checkpoint=given.checkpoint,
            stated=stated,
            on_note=notes.append,
        )
    except Undecided as error:
        raise UserError(f"{error.cause} {CURES[error.subject]}") from None
    return classifier, notes


def main(given: flags.FlagValues, options: dict[str, Any], radii: list[float]) -> None:
    from co_jax import settings
    from co_jax.data import load_dataset
    from co_jax.data.classes import by_name, by_outputs
    from co_jax.evaluation.inputs import check_radii
    from co_jax.interop.preprocessing import Preprocessing, read_preprocessing, resizing_notes
    from co_jax.models import MODELS
    from co_jax.runs.evaluations import evaluate_on_test_images
    from co_jax.runs.models import find_source, find_torch_model

    kind = given.model and choose("model", given.model, MODELS)
    model: Model
    notes: list[str]
    if given.torch:
        model, notes, own = find_torch_model(given.torch), [], Preprocessing()
        dataset = load_dataset(given.data, given.image_size)
    else:
        own = read_preprocessing(given.weights)
        module = settings.assign(ModelSettings(kind), given.set).model
        dataset = load_dataset(given.data, given.image_size or own.size).with_resizing(own.resizing)
        if {*dataset.class_names} <= {*own.class_names}:
            dataset = by_name(dataset, own.class_names)  # now, as accuracy may decide how it loads
        model, notes = load(given, module, dataset)
    few = min(max(options.get("batch_size") or 8, 1), 8)  # it may take no more at once
    count, logits = count_outputs(model, dataset, few), functools.partial(logits_of, model, few)
    dataset, more = by_outputs(dataset, count, logits, own.class_names)
    notes += [*more, *resizing_notes(dataset)]
    for note in notes:  # now too, as the result may be hours away
        cli.say(note)
    if given.weights:
        notes = [normalisation_note(model.network), *notes]  # type: ignore[union-attr]
    shape = dataset.test_images.shape[1:]
    check_radii(radii, options["norm"], shape)
    if given.transfer_from:
        options["transfer_from"] = find_source(given.transfer_from, shape, kind, dataset)
    if given.results is None:
        cli.say("The result is not saved. To keep it and be able to resume, add --results=FOLDER.")
    evaluate = functools.partial(evaluate_on_test_images, model, dataset, **options)
    models = [Evaluated([given.torch or given.weights], evaluate, notes)]
    carry_out(given, models, radii, options["norm"], options.get("folder", Path()))


def count_outputs(model: Model, dataset: Dataset, batch_size: int) -> int:
    from co_jax.evaluation.host_models import TorchModel
    from co_jax.evaluation.inputs import count_classes

    with model.evaluating() if isinstance(model, TorchModel) else contextlib.nullcontext():
        return count_classes(model, (dataset.test_images[[0] * batch_size] / 255).astype("float32"))


def logits_of(model: Model, batch_size: int, pixels: np.ndarray) -> np.ndarray:
    import jax
    import numpy as np

    from co_jax.evaluation.host_models import TorchModel

    images = pixels / np.float32(255)
    batches = np.split(images, range(batch_size, len(images), batch_size))
    if isinstance(model, TorchModel):
        with model.evaluating():
            return np.concatenate([*map(model.logits, batches)])
    call = jax.jit(lambda classifier, batch: classifier(batch))
    return np.concatenate([call(model, batch) for batch in batches])


def normalisation_note(network: Network) -> str:
    """The result always states the one used, whoever chose it."""
    if not any(network.mean) and set(network.deviation) == {1}:
        return "The model was given raw pixels."
    mean, deviation = (
        ",".join(f"{value:.4g}" for value in values) for values in (network.mean, network.deviation)
    )
    return f"The input was normalised by mean {mean} and deviation {deviation}."
