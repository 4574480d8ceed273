"""What a run must remember of its data."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn

from co_jax.data.batches import channel_statistics
from co_jax.data.dataset import Dataset
from co_jax.data.resizing import Resizing
from co_jax.errors import require
from co_jax.network import Network

Normalising = tuple[tuple[float, ...], tuple[float, ...]]  # the means, and the deviations


def recipes_normalisation(dataset: Dataset, standardize: bool) -> Normalising:
    require(
        len(dataset.train_labels),
        "The data has only test images, which is enough to evaluate weights but not to "
        "train. Add train_images and train_labels to the file, or train/ to the folder.",
    )
    return channel_statistics(dataset.train_images) if standardize else ((0.0,), (1.0,))


@dataclasses.dataclass(frozen=True)
class DataDescription:
    digest: str
    image_shape: tuple[int, ...]
    num_classes: int
    class_names: tuple[str, ...]
    mean: tuple[float, ...]  # with `deviation`, the model's input normalisation
    deviation: tuple[float, ...]
    resizing: Resizing | None = None  # of the weights that the run began from

    @classmethod
    def of(cls, dataset: Dataset, normalisation: Normalising) -> "DataDescription":
        shape, names = dataset.train_images.shape[1:], tuple(dataset.class_names)
        return cls(
            dataset.digest, shape, dataset.num_classes, names, *normalisation, dataset.resizing
        )

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "DataDescription":
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in saved.items()
        }
        resizing = fields.pop("resizing", None)
        return cls(**fields, resizing=resizing and Resizing(**resizing))

    def to_json(self) -> dict[str, Any]:
        return {k: v for k, v in dataclasses.asdict(self).items() if v is not None}

    def network(self, model: nn.Module) -> Network:
        return Network(model, self.mean, self.deviation).with_fields(num_classes=self.num_classes)
