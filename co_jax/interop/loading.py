"""Fits a PyTorch state dict to a built-in model: every key is used, or the file is refused."""

import warnings
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from co_jax.data.dataset import Dataset
from co_jax.errors import UserError, require, unknown
from co_jax.interop import layout
from co_jax.interop.key_names import plain_keys, sequential_layers
from co_jax.interop.layout import Tensors
from co_jax.interop.questions import answer_open_questions
from co_jax.interop.undecided import Undecided
from co_jax.interop.weight_files import read_weight_file
from co_jax.models import MODELS
from co_jax.network import Network, TrainedClassifier
from co_jax.types import PyTree

MNIST_LAYERS = ("conv1", "conv2", "fc1", "fc2")


def load_weights(
    path: str | Path,
    network: Network,
    image_shape: tuple[int, ...],
    *,
    data: Dataset | None = None,
    checkpoint: str | None = None,
    stated: Collection[str] = (),
    on_note: Callable[[str], None] | None = None,
) -> TrainedClassifier:
    """The classifier in a `.safetensors` or PyTorch file.

    What `network` leaves at its default comes from the file: sizes, `final_norm`, and any
    normalisation that it holds. A state dict may leave the normalisation and the shortcuts' wiring
    open. Then its batch-norm statistics decide, or else its accuracy on `data`, and a note gives
    the evidence. If `data` cannot decide either, the file is refused. Without `data`, what stays
    open keeps its default, and a note says that it was assumed.

    Args:
        path: The file. No code in it is run.
        network: A built-in model behind its normalisation.
        image_shape: (height, width, channels).
        data: Images of the kind that the model was trained on.
        checkpoint: The entry to read, such as "best", if the file holds several sets of weights.
        stated: What `network` states although it has the default: "normalisation", or the names
            of the model's fields.
        on_note: Takes each note. By default they are Python warnings.
    """
    name = layout.model_name(network.module)
    stated = _all_stated(network, name, stated)
    try:
        file = read_weight_file(Path(path).expanduser(), checkpoint)
        tensors, normalisation = plain_keys(file.tensors)
        for key, value in (tensors | normalisation).items():
            if not np.isfinite(value.astype(np.float32)).all():
                raise UserError(f"{key!r} holds NaN or infinity. Pass an earlier checkpoint.")
        if file.settings:
            network = _as_exported(network, name, file.settings, stated)
            stated.add("shortcut")
        network = _sized_for(tensors, network, name, stated)
        if normalisation:
            network = _with_normalisation(network, normalisation, image_shape[-1], stated)
            stated.add("normalisation")
        classifier = network.classifier(_variables(tensors, network, name, image_shape))
        classifier, notes = answer_open_questions(classifier, image_shape, stated, data)
    except Undecided as error:
        raise Undecided(error.subject, f"Cannot use {str(path)!r}. {error.cause}") from None
    except UserError as error:
        raise UserError(f"Cannot use {str(path)!r}. {error}") from None
    for note in (*notes, *file.notes):
        if on_note:
            on_note(note)
        else:
            warnings.warn(note, stacklevel=2)
    return classifier


def _all_stated(network: Network, name: str, stated: Collection[str]) -> set[str]:
    """Those named, and whatever differs from its default."""
    ours, default = layout.model_settings(network.module), layout.model_settings(MODELS[name])
    differs = {field: value != default[field] for field, value in ours.items()}
    differs["normalisation"] = network != Network(network.module)
    for subject in stated:
        if subject not in differs:
            raise unknown("setting", subject, differs)
    return {*stated, *filter(differs.get, differs)}


def _as_exported(
    network: Network, name: str, settings: dict[str, Any], stated: Collection[str]
) -> Network:
    if settings.get("model", name) != name:
        raise UserError(f"It was exported from {settings['model']!r}, not {name}. Pass that model.")
    shortcut = settings.get("shortcut", "activated")  # the only wiring before there was a choice
    exported = network.with_fields(shortcut=shortcut)
    require(
        exported == network or "shortcut" not in stated,
        f"It was exported with shortcut={shortcut}, which contradicts the stated one. State none.",
    )
    return exported


def _sized_for(tensors: Tensors, network: Network, name: str, stated: Collection[str]) -> Network:
    def size(key: str) -> int:
        return tensors[key].size if key in tensors else 0

    if name == "wide_resnet":
        blocks = {key.split(".")[2] for key in tensors if key.startswith("block1.layer.")}
        found = {"num_classes": size("fc.bias"), "width": size("bn1.bias") // 64}
        found["depth"] = len(blocks) and 6 * len(blocks) + 4
    elif name == "mnist_cnn":
        found = {"num_classes": size(f"{sequential_layers(tensors, MNIST_LAYERS)['fc2']}.bias")}
    else:
        found = {"num_classes": size("linear.bias"), "width": size("layer1.0.bn1.bias")}
    sizes = {field: value for field, value in found.items() if value and field not in stated}
    return network.with_fields(**sizes, final_norm=any(key.startswith("bn.") for key in tensors))


def _with_normalisation(
    network: Network, held: Tensors, channels: int, stated: Collection[str]
) -> Network:
    for key, value in held.items():
        if value.size not in (1, channels):
            raise _mismatch(key, value.shape, (channels, 1, 1))
    (_, mean), (key, deviation) = held.items()
    require((deviation > 0).all(), f"{key!r} must be positive, as images are divided by it.")
    top = 255 if mean.max() > 1 and deviation.max() > 1 else 1  # the model's own white
    carried = Network(network.module, _as_floats(mean, top), _as_floats(deviation, top))
    if "normalisation" not in stated:
        return carried
    precision = max(float(jnp.finfo(mean.dtype).eps), 1e-6)
    for given, found in ((network.mean, carried.mean), (network.deviation, carried.deviation)):
        if len(given) not in (1, channels) or not np.allclose(given, found, rtol=precision):
            raise UserError(
                f"It carries mean {carried.mean} and deviation {carried.deviation}, which "
                f"contradict the stated {network.mean} and {network.deviation}. State none."
            )
    return carried


def _as_floats(values: np.ndarray, unit: int) -> tuple[float, ...]:
    """The shortest decimals that give the same float32s; one alone if all channels share it."""
    floats = tuple(float(str(value)) for value in values.astype(np.float32).ravel() / unit)
    return floats[:1] if len(set(floats)) == 1 else floats


def _places(
    tensors: Tensors, network: Network, name: str, image_shape: tuple[int, ...]
) -> dict[str, tuple[tuple[str, ...], tuple[int, ...]]]:
    """By the key that the file should have for it, each variable's path and shape."""
    shapes = flatten_dict(jax.eval_shape(lambda: network.init(jax.random.key(0), image_shape)))
    layers = sequential_layers(tensors, MNIST_LAYERS) if name == "mnist_cnn" else {}
    return {
        layout.torch_key((path[0], layers.get(path[1], path[1]), *path[2:])): (path, leaf.shape)
        for path, leaf in shapes.items()
    }


def _variables(
    tensors: Tensors, network: Network, name: str, image_shape: tuple[int, ...]
) -> PyTree:
    places = _places(tensors, network, name, image_shape)
    missing, unused = set(places) - set(tensors), set(tensors) - set(places)
    faults = [f"lacks {_some(missing)}"] if missing else []
    faults += [f"has {_some(unused)}, which {name} does not use"] if unused else []
    if faults:
        raise UserError(f"It {', and '.join(faults)}. {_whose_keys(tensors)}")

    variables = {}
    for key, (path, shape) in places.items():
        axes = layout.torch_axes(len(shape))
        expected = tuple(shape[axis] for axis in axes)
        if tensors[key].shape != expected:
            raise _mismatch(key, tensors[key].shape, expected)
        variables[path] = jnp.asarray(tensors[key].astype(np.float32).transpose(np.argsort(axes)))
    return unflatten_dict(variables)


def _whose_keys(tensors: Tensors) -> str:
    for name, module in MODELS.items():
        network = _sized_for(tensors, Network(module), name, stated=())
        if _places(tensors, network, name, (8, 8, 3)).keys() == tensors.keys():
            return f"Its keys are those of {name}: pass that model, and state no sizes."
    return f"Its architecture is none of those that can be loaded: {', '.join(MODELS)}."


def _some(keys: Iterable[str]) -> str:
    ordered = sorted(keys)
    more = f" and {len(ordered) - 2} more" if len(ordered) > 2 else ""
    return ", ".join(map(repr, ordered[:2])) + more


def _mismatch(key: str, found: tuple[int, ...], expected: tuple[int, ...]) -> UserError:
    return UserError(
        f"{key!r} has shape {found} in the file and {expected} in the model. "
        "Pass the model, width and data that it was trained with."
    )
