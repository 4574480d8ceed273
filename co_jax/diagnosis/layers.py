"""A model's layers, and edits to their weights. An edited model needs no program of its own."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from co_jax.network import TrainedClassifier

Path = tuple[Any, ...]  # of an array among the variables


class Layer(NamedTuple):
    """A module with a matrix of weights, and the normalisations up to the next such module."""

    name: str
    paths: list[Path]
    output: str | None  # its key in `intermediates`, if it gives a row for each image
    kernel: Path | None  # the weights whose last axis is the output's channels


def _owner(path: Path) -> str:
    """Linen nests its names, and NNX's are dotted. A weight of the model itself owns itself."""
    keys = [str(part.key) for part in path[1:] if isinstance(part, jax.tree_util.DictKey)]
    parts = "/".join(keys).replace(".", "/").split("/")
    return "/".join(parts[:-1] or parts)


def find_layers(classifier: TrainedClassifier, images: np.ndarray) -> list[Layer]:
    """In the order that they are called. Nothing is computed."""
    shapes: dict[str, tuple[int, ...]] = {}  # filled while tracing, as JAX would sort a result

    def trace(given: jax.Array) -> None:
        shapes.update({name: x.shape for name, x in classifier.intermediates(given).items()})

    jax.eval_shape(trace, images)
    called = {name.replace(".", "/"): name for name in shapes}
    owned: dict[str, dict[Path, Any]] = {name: {} for name in called}
    for path, array in jax.tree.leaves_with_path(classifier.variables):
        owned.setdefault(_owner(path), {})[path] = array
    layers: list[Layer] = []
    for name, arrays in owned.items():
        matrices = [path for path in arrays if path[0].key == "params" and arrays[path].ndim > 1]
        if matrices or (arrays and not layers):
            shape = shapes.get(called.get(name, ""), ())
            output = called[name] if len(shape) > 1 and shape[0] == len(images) else None
            kernels = (path for path in matrices if output and arrays[path].shape[-1] == shape[-1])
            layers.append(Layer(name, [*arrays], output, next(kernels, None)))
        elif arrays:
            layers[-1].paths.extend(arrays)
    return layers


def weights_of(classifier: TrainedClassifier) -> dict[Path, Any]:
    return dict(jax.tree.leaves_with_path(classifier.variables))


def _with(classifier: TrainedClassifier, arrays: dict[Path, Any]) -> TrainedClassifier:
    variables = jax.tree.map_with_path(arrays.get, classifier.variables)
    return dataclasses.replace(classifier, variables=jax.device_put(variables))


def restored(
    classifier: TrainedClassifier, layer: Layer, earlier: TrainedClassifier
) -> TrainedClassifier:
    weights = weights_of(earlier)
    return _with(classifier, {path: weights[path] for path in layer.paths})


def without_channels(
    classifier: TrainedClassifier, layer: Layer, channels: Sequence[int]
) -> TrainedClassifier:
    """Their filters are zero, so they give only their bias."""
    assert layer.kernel
    kernel = np.array(weights_of(classifier)[layer.kernel])
    kernel[..., channels] = 0
    return _with(classifier, {layer.kernel: kernel})
