"""A run to time: its data, its size, and the flags that start it."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from co_jax.data import Dataset
from co_jax.data.dataset import from_arrays
from co_jax.errors import require
from co_jax.options import make_config
from co_jax.options.config import Config

METHOD = "rs_fgsm_wo_proj"
CIFAR_EPOCHS = 15


def patterns(train: int, test: int = 10_000) -> Dataset:
    """Ten coarse patterns. Each image blends its own with a fainter one, so some are near a tie."""
    rng = np.random.default_rng(0)
    coarse = rng.choice(np.array([-1, 1], np.float32), (10, 4, 2, 3))
    mirrored = np.concatenate([coarse, coarse[:, :, ::-1]], axis=2)  # a flip keeps the class
    labels, others = rng.integers(0, 10, (2, train + test))
    faintness = rng.random((train + test, 1, 1, 1), np.float32)
    blends = (96 + 24 * (mirrored[labels] + faintness * mirrored[others])).astype(np.uint8)
    images = blends.repeat(8, axis=1).repeat(8, axis=2)
    images += rng.integers(0, 64, images.shape, np.uint8)
    return from_arrays((images[:train], labels[:train]), (images[train:], labels[train:]))


def resized(dataset: Dataset, count: int) -> Dataset:
    """With `count` training images, spread evenly over the set or repeated."""
    chosen = np.arange(count) * len(dataset.train_labels) // count
    return dataclasses.replace(
        dataset,
        train_images=dataset.train_images[chosen],
        train_labels=dataset.train_labels[chosen],
    )


def validation_count(images: int) -> int:
    """CIFAR-10's share of a smaller set, as the default fifth would let the monitor dominate."""
    return min(1000, max(images // 50, 2))


@dataclasses.dataclass(frozen=True)
class Training:
    recipe: str
    model: str | None  # None: the recipe's own
    overrides: Sequence[str]
    epochs: int | None
    batch_size: int | None
    dataset: Dataset
    source: str  # the data's name, for the reader

    def __post_init__(self) -> None:
        size = self.config.batch_size
        require(
            size <= self.train_examples,
            f"A batch of {size} is more than the {self.train_examples} images that the "
            f"{self.recipe} recipe would train on. Raise --train_examples.",
        )

    @property
    def validation(self) -> int:
        return validation_count(len(self.dataset.train_labels))

    @property
    def train_examples(self) -> int:
        return len(self.dataset.train_labels) - self.validation

    @property
    def config(self) -> Config:
        return make_config(
            METHOD,
            self.recipe,
            model=self.model,
            overrides=self.overrides,
            epochs=self.epochs,
            batch_size=self.batch_size,
            validation=self.validation,
        )

    def about(self) -> dict[str, Any]:
        size = {"epochs": self.config.epochs, "batch_size": self.config.batch_size}
        size |= {"train_examples": self.train_examples, "validation": self.validation}
        model = " ".join([self.config.model_name, *self.overrides])
        return {"recipe": self.recipe, "model": model, "data": self.source, "size": size}

    def write_data(self, path: Path) -> None:
        names = ("train_images", "train_labels", "test_images", "test_labels", "class_names")
        np.savez(path, **{name: getattr(self.dataset, name) for name in names})

    def flags(self, data: Path, workdir: Path) -> list[str]:
        """For `experiments.train`."""
        config = self.config
        given: dict[str, Any] = {"method": METHOD, "recipe": self.recipe}
        given |= {"model": self.model, "data": data}
        given |= {"epochs": config.epochs, "validation": self.validation, "workdir": workdir}
        assignments = [f"batch_size={config.batch_size}", *self.overrides]
        flags = [f"--{name}={value}" for name, value in given.items() if value is not None]
        return flags + [f"--set={assignment}" for assignment in assignments]
