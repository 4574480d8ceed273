"""Weights from a file as the start of training, on data that they may not have been made for."""

import math
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from co_jax.data.dataset import Dataset
from co_jax.errors import UserError, require
from co_jax.interop import layout
from co_jax.interop.detection import answer_open_questions
from co_jax.interop.layout import Tensors, head_of
from co_jax.interop.loading import blaming, read_model, variables_of
from co_jax.interop.weight_files import Undecided
from co_jax.network import Network
from co_jax.types import PyTree

FIRST_KERNELS = ("conv1.weight", "patch_embed.proj.weight")


class Beginning(NamedTuple):
    network: Network  # with the file's sizes and normalisation, and the data's classes
    variables: PyTree  # without a head, if the classes differ
    notes: list[str]


def begin_from(
    source: str | Path,
    network: Network,
    data: Dataset,
    fallback: Network,
    stated: tuple[str, ...] = (),
) -> Beginning:
    """What the file and the data leave open takes a default, such as `fallback`'s normalisation."""
    name, shape = layout.model_name(network.module), data.train_images.shape[1:]
    channels = 3 if shape[-1] == 1 else shape[-1]  # a file for colour serves grey too
    with blaming(source):
        try:
            tensors, found, known, notes = read_model(source, network, None, stated, channels)
        except Undecided as error:  # training has no argument that chooses
            raise UserError(f"{error.cause} Save one of them in a file of its own.") from None
        tensors, found = _on_channels(tensors, found, shape[-1], notes)
        if name == "vit" and "pos_embed" in tensors:
            tensors["pos_embed"] = _on_grid(tensors["pos_embed"], found, shape, notes)
        classifier = found.classifier(variables_of(tensors, found, name, shape))
        require(
            {len(found.mean), len(found.deviation)} <= {1, shape[-1]},
            "Its mean and deviation must have one number, or one for each of the images' "
            f"channels ({shape[-1]}).",
        )
        classes = found.module.num_classes
        keeps_head = classes == data.num_classes
        classifier, more = answer_open_questions(
            classifier, shape, known, data, fallback=fallback, has_labels=keeps_head
        )
    variables = jax.device_get(classifier.variables)
    if not keeps_head:
        del variables["params"][head_of(name)]
        notes.append(f"It has {classes} classes and the data {data.num_classes}: its head is new.")
    fitted = classifier.network.with_fields(num_classes=data.num_classes)
    return Beginning(fitted, variables, [*notes, *more])


def _on_channels(
    tensors: Tensors, network: Network, channels: int, notes: list[str]
) -> tuple[Tensors, Network]:
    """A grey image is a colour one whose channels agree."""
    keys = [key for key in FIRST_KERNELS if key in tensors and tensors[key].shape[1:2] == (3,)]
    if channels != 1 or not keys:
        return tensors, network
    notes.append("It was made for colour, so its first kernel is summed over the channels.")
    summed = {key: tensors[key].astype(np.float32).sum(axis=1, keepdims=True) for key in keys}
    mean, deviation = (
        (round(float(np.mean(each)), 4),) for each in (network.mean, network.deviation)
    )
    return tensors | summed, Network(network.module, mean, deviation)


def _on_grid(
    places: np.ndarray, network: Network, shape: tuple[int, ...], notes: list[str]
) -> np.ndarray:
    """A ViT's position embedding, resized for another number of patches."""
    patch = network.module.patch_size_for(shape)
    rows, columns = shape[0] // patch, shape[1] // patch
    if places.ndim != 3 or places.shape[1] == 1 + rows * columns:
        return places
    side = math.isqrt(places.shape[1] - 1)
    require(1 + side**2 == places.shape[1], "Its patches are no square. Use its own `image_size`.")
    notes.append(f"Its {side}×{side} positions are resized to {rows}×{columns}.")
    grid = places[0, 1:].astype(np.float32).reshape(side, side, -1)
    resized = jax.image.resize(grid, (rows, columns, grid.shape[-1]), "bicubic")
    return np.concatenate([places[:, :1], np.reshape(resized, (1, rows * columns, -1))], axis=1)
