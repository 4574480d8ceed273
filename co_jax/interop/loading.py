"""Fits a PyTorch state dict to a built-in model, which must use every key of the network's."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from co_jax.data.dataset import Dataset
from co_jax.errors import UserError, require, unknown
from co_jax.interop import layout
from co_jax.interop.detection import answer_open_questions
from co_jax.interop.hub import read_companions, weights_path
from co_jax.interop.layout import (
    MNIST_LAYERS,
    TRANSFORMERS_EPSILON,
    Tensors,
    fields_in,
    in_our_names,
    is_transformers_vit,
    sequential_layers,
)
from co_jax.interop.weight_files import Undecided, read_weight_file, some
from co_jax.models import MODELS
from co_jax.network import Network, TrainedClassifier
from co_jax.types import PyTree

UNSEEN_FIELDS = ("shortcut", "activation", "stem", "heads", "norm_epsilon")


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
        path: The file, a folder of `save_pretrained`, or `hf:OWNER/NAME`. No code in it is run.
        network: A built-in model behind its normalisation.
        image_shape: (height, width, channels).
        data: Images of the kind that the model was trained on.
        checkpoint: The entry to read, such as "best", if the file holds several sets of weights.
        stated: What `network` states although it has the default: "normalisation", or the names
            of the model's fields.
        on_note: Takes each note. By default they are Python warnings.
    """
    name = layout.model_name(network.module)
    _all_stated(network, name, stated)
    with blaming(path):
        tensors, network, known, notes = read_model(
            path, network, checkpoint, stated, image_shape[-1]
        )
        classifier = network.classifier(variables_of(tensors, network, name, image_shape))
        classifier, decisions = answer_open_questions(classifier, image_shape, known, data)
    for note in (*decisions, *notes):
        if on_note:
            on_note(note)
        else:
            warnings.warn(note, stacklevel=2)
    return classifier


@contextlib.contextmanager
def blaming(path: str | Path) -> Iterator[None]:
    try:
        yield
    except Undecided as error:
        raise Undecided(error.subject, f"Cannot use {str(path)!r}. {error.cause}") from None
    except UserError as error:
        raise UserError(f"Cannot use {str(path)!r}. {error}") from None


def read_model(
    source: str | Path,
    network: Network,
    checkpoint: str | None,
    stated: Collection[str],
    channels: int,
) -> tuple[Tensors, Network, set[str], list[str]]:
    """The tensors under our names, the network that they describe, what is settled, and notes."""
    name, path = layout.model_name(network.module), weights_path(source)
    stated = _all_stated(network, name, stated)
    (tensors, normalisation, notes), settings = read_weight_file(path, checkpoint)
    for key, value in (tensors | normalisation).items():
        if not np.isfinite(value.astype(np.float32)).all():
            raise UserError(f"{key!r} holds NaN or infinity. Pass an earlier checkpoint.")
    beside = read_companions(path)
    fields = {"norm_epsilon": TRANSFORMERS_EPSILON} if is_transformers_vit(tensors) else {}
    tensors = in_our_names(tensors, name)
    network = _with_unstated(network, fields | beside.fields | fields_in(tensors, name), stated)
    if settings:
        network = _as_exported(network, name, settings, stated)
        stated.add("shortcut")
    if normalisation := normalisation or (
        {} if "normalisation" in stated else beside.normalisation
    ):
        network = _with_normalisation(network, normalisation, channels, stated)
        stated.add("normalisation")
    return tensors, network, stated, list(notes)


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
    ours = layout.model_settings(network.module)
    # What no tensor shows. A file that lacks one of these is from before there was a choice.
    hidden = {"shortcut": "activated", "activation": "relu"} | settings
    hidden = {field: hidden[field] for field in UNSEEN_FIELDS if field in hidden and field in ours}
    for field, value in hidden.items():
        require(
            field not in stated or value == ours[field],
            f"It was exported with {field}={value}, which contradicts the stated one. State none.",
        )
    return network.with_fields(**hidden)


def _with_unstated(network: Network, fields: dict[str, Any], stated: Collection[str]) -> Network:
    chosen = {name: x for name, x in fields.items() if name not in stated or name == "final_norm"}
    return network.with_fields(**chosen)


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
        if (len(given) != len(found) and 1 not in (len(given), len(found))) or not np.allclose(
            given, found, rtol=precision
        ):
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


def variables_of(
    tensors: Tensors, network: Network, name: str, image_shape: tuple[int, ...]
) -> PyTree:
    places = _places(tensors, network, name, image_shape)
    missing, unused = set(places) - set(tensors), set(tensors) - set(places)
    faults = [f"lacks {some(missing)}"] if missing else []
    faults += [f"has {some(unused)}, which {name} does not use"] if unused else []
    if faults:
        raise UserError(f"It {', and '.join(faults)}. {_whose_keys(tensors)}")

    variables = {}
    for key, (path, shape) in places.items():
        axes = layout.torch_axes(len(shape))
        expected = tuple(shape[axis] for axis in axes)
        if tensors[key].shape != expected:
            raise _mismatch(key, tensors[key].shape, expected)
        variables[path] = jnp.asarray(tensors[key].astype(np.float32).transpose(*np.argsort(axes)))
    return unflatten_dict(variables)


def _whose_keys(tensors: Tensors) -> str:
    for name, module in MODELS.items():
        ours = in_our_names(tensors, name)
        with contextlib.suppress(UserError):  # sizes that this model cannot have
            network = Network(module).with_fields(**fields_in(ours, name) | {"patch_size": 1})
            if _places(ours, network, name, (8, 8, 3)).keys() == ours.keys():
                return f"Its keys are those of {name}: pass that model, and state no sizes."
    return f"Its architecture is none of those that can be loaded: {', '.join(MODELS)}."


def _mismatch(key: str, found: tuple[int, ...], expected: tuple[int, ...]) -> UserError:
    return UserError(
        f"{key!r} has shape {found} in the file and {expected} in the model. "
        "Pass the model, width and data that it was trained with."
    )
