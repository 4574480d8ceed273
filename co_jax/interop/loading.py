"""Fits a PyTorch state dict to a built-in model: every key is used, or the file is refused."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from co_jax.errors import UserError
from co_jax.interop import layout
from co_jax.interop.weight_files import read_weight_file
from co_jax.models import MODELS
from co_jax.network import Network, TrainedClassifier
from co_jax.types import PyTree

Tensors = dict[str, np.ndarray]

MAX_SIZE_SETTING = 1024  # for a width or depth that a file states


def load_weights(
    path: str | Path, network: Network, image_shape: tuple[int, ...]
) -> TrainedClassifier:
    """The classifier in a `.safetensors`, `.pt` or `.pth` file, for (H, W, C) images.

    The file decides `final_norm`. An exported file also brings its normalisation, width and depth,
    which apply where `network` has the defaults and must agree with it elsewhere.
    """
    name = layout.model_name(network.module)
    try:
        tensors, settings = read_weight_file(Path(path).expanduser())
        for key, value in tensors.items():
            if not np.isfinite(value.astype(np.float32)).all():
                raise UserError(f"{key!r} holds NaN or infinity. Pass an earlier checkpoint.")
        network = _with_settings(network, name, settings)
        network = network.with_fields(final_norm=any(key.startswith("bn.") for key in tensors))
        if layout.MEAN in tensors and layout.DEVIATION in tensors:
            mean, deviation = tensors.pop(layout.MEAN), tensors.pop(layout.DEVIATION)
            network = _with_normalisation(network, mean, deviation, image_shape[-1])
        return network.classifier(_variables(tensors, network, name, image_shape))
    except UserError as error:
        raise UserError(f"Cannot use {str(path)!r}. {error}") from None


def _with_settings(network: Network, name: str, settings: dict[str, Any]) -> Network:
    if settings.get("model", name) != name:
        raise UserError(f"It was exported from {settings['model']!r}, not {name}. Pass that model.")
    for field in ("width", "depth"):
        value = settings.get(field)
        is_default = getattr(network.module, field, None) == getattr(MODELS[name], field, None)
        if is_default and type(value) is int and value <= MAX_SIZE_SETTING:
            network = network.with_fields(**{field: value})
    return network


def _with_normalisation(
    network: Network, mean: np.ndarray, deviation: np.ndarray, channels: int
) -> Network:
    for key, value in ((layout.MEAN, mean), (layout.DEVIATION, deviation)):
        if value.size not in (1, channels):
            raise _mismatch(key, value.shape, (channels, 1, 1))
    if (deviation <= 0).any():
        raise UserError(f"{layout.DEVIATION!r} must be positive, as images are divided by it.")
    carried = Network(network.module, _as_floats(mean), _as_floats(deviation))
    if network == Network(network.module):
        return carried
    precision = max(float(jnp.finfo(mean.dtype).eps), 1e-6)
    for stated, held in ((network.mean, carried.mean), (network.deviation, carried.deviation)):
        if len(stated) not in (1, channels) or not np.allclose(stated, held, rtol=precision):
            raise UserError(
                f"It carries mean {carried.mean} and deviation {carried.deviation}, which "
                f"contradict the stated {network.mean} and {network.deviation}. State none."
            )
    return carried


def _as_floats(values: np.ndarray) -> tuple[float, ...]:
    """The shortest decimals that give the same float32s; one alone if all channels share it."""
    floats = tuple(float(str(value)) for value in values.astype(np.float32).ravel())
    return floats[:1] if len(set(floats)) == 1 else floats


def _variables(
    tensors: Tensors, network: Network, name: str, image_shape: tuple[int, ...]
) -> PyTree:
    shapes = flatten_dict(jax.eval_shape(lambda: network.init(jax.random.key(0), image_shape)))
    keys = {path: layout.torch_key(path) for path in shapes}
    if name == "mnist_cnn":
        layers = _sequential_layers(tensors, ("conv1", "conv2", "fc1", "fc2"))
        keys = {path: key.replace(path[1], layers[path[1]]) for path, key in keys.items()}

    missing, unused = set(keys.values()) - set(tensors), set(tensors) - set(keys.values())
    faults = [f"lacks {_some(missing)}"] if missing else []
    faults += [f"has {_some(unused)}, which {name} does not use"] if unused else []
    if faults:
        raise UserError(f"It {', and '.join(faults)}. Pass the model that it was saved from.")

    variables = {}
    for path, key in keys.items():
        axes = layout.torch_axes(shapes[path].ndim)
        expected = tuple(shapes[path].shape[axis] for axis in axes)
        if tensors[key].shape != expected:
            raise _mismatch(key, tensors[key].shape, expected)
        variables[path] = jnp.asarray(tensors[key].astype(np.float32).transpose(np.argsort(axes)))
    return unflatten_dict(variables)


def _sequential_layers(tensors: Tensors, layers: tuple[str, ...]) -> dict[str, str]:
    """What the file calls each layer. `torch.nn.Sequential` numbers them, ReLUs included."""
    prefixes = {key.partition(".")[0] for key in tensors}
    numbers = sorted(filter(str.isdecimal, prefixes), key=int)
    return dict(zip(layers, numbers if len(numbers) == len(layers) else layers, strict=True))


def _some(keys: Iterable[str]) -> str:
    ordered = sorted(keys)
    more = f" and {len(ordered) - 3} more" if len(ordered) > 3 else ""
    return ", ".join(map(repr, ordered[:3])) + more


def _mismatch(key: str, found: tuple[int, ...], expected: tuple[int, ...]) -> UserError:
    return UserError(
        f"{key!r} has shape {found} in the file and {expected} in the model. "
        "Pass the model, width and data that it was trained with."
    )
