"""The two training runs behind the whole jobs: their size, and how each side is told of them."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from co_jax.data import Dataset, load_dataset
from co_jax.errors import require
from co_jax.optimizers import Optimizer
from co_jax.options.config import Config
from co_jax.options.resolve import make_config
from experiments.benchmark.jobs import TrainingJob
from experiments.benchmark.ours import step_job
from experiments.benchmark.plan import Request
from experiments.benchmark.stand_ins import cifar_shaped, resized, with_test_images

METHOD = "rs_fgsm_wo_proj"
CIFAR_EPOCHS = 15
# About a minute on two cores, where the full job takes hours.
CPU_CIFAR_IMAGES, CPU_CIFAR_OVERRIDES = 1_560, ("model.width=16",)


def validation_count(images: int) -> int:
    """CIFAR-10's share of a smaller set, as the default fifth would let the monitor dominate."""
    return min(1000, max(images // 50, 2))


@dataclasses.dataclass(frozen=True)
class Training:
    recipe: str
    model: str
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
            f"{self.recipe} recipe would train on. Raise --train_examples or lower --batch_size.",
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
        model = " ".join([self.model, *self.overrides])
        return {"recipe": self.recipe, "model": model, "data": self.source, "size": size}

    def write_data(self, path: Path) -> None:
        names = ("train_images", "train_labels", "test_images", "test_labels", "class_names")
        np.savez(path, **{name: getattr(self.dataset, name) for name in names})

    def flags(self, data: Path, workdir: Path) -> list[str]:
        """For `experiments.train`."""
        config = self.config
        given = {"method": METHOD, "recipe": self.recipe, "model": self.model, "data": data}
        given |= {"epochs": config.epochs, "validation": self.validation, "workdir": workdir}
        assignments = [f"batch_size={config.batch_size}", *self.overrides]
        flags = [f"--{name}={value}" for name, value in given.items()]
        return flags + [f"--set={assignment}" for assignment in assignments]

    def rival_job(self, data: Path, workdir: Path) -> TrainingJob:
        config = self.config
        attack: Any = config.method.attack
        assert isinstance(config.optimizer, Optimizer)
        schedule, is_adam = config.optimizer.schedule, config.optimizer.kind == "adam"
        assert schedule.between == "linear" and schedule.stairs is None
        settings = {
            field.name: getattr(config.model, field.name)
            for field in dataclasses.fields(config.model)
            if field.name not in ("dtype", "name", "parent")
        }
        settings["image_shape"] = self.dataset.train_images.shape[1:]
        settings["num_classes"] = self.dataset.num_classes
        return TrainingJob(
            data=str(data),
            workdir=str(workdir),
            model=self.model,
            model_settings=settings,
            standardize=config.standardize,
            validation=self.validation,
            epochs=config.epochs,
            rate_at=schedule.at,
            rate_factors=schedule.factors,
            step=dataclasses.replace(step_job(config), adam=is_adam, clip_start=attack.start.clip),
        )


def repeated_digits(train: int) -> Dataset:
    """Real digits, as the cost of attacks and of DeepFool depends on what the model has learnt."""
    return with_test_images(resized(load_dataset("digits"), train), 10_000)


def mnist_training(plan: Request, given: Dataset | None) -> Training:
    """The `mnist` recipe with its own network, at full size on any device."""
    given = given if plan.mnist_data is None else load_dataset(plan.mnist_data)
    count = plan.train_examples or (len(given.train_labels) if given else 60_000)
    dataset = resized(given, count) if given else repeated_digits(count)
    source = plan.mnist_data or plan.data or "repeated MNIST-shaped digits"
    return Training("mnist", "mnist_cnn", (), plan.epochs, plan.batch_size, dataset, source)


def cifar_training(plan: Request, given: Dataset | None, on_cpu: bool) -> Training:
    full = len(given.train_labels) if given else 50_000
    count = plan.train_examples or (min(full, CPU_CIFAR_IMAGES) if on_cpu else full)
    dataset = resized(given, count) if given else cifar_shaped(repeated_digits(count))
    narrower = CPU_CIFAR_OVERRIDES if on_cpu and plan.model == "preact_resnet18" else ()
    overrides, epochs = plan.overrides or narrower, plan.epochs or CIFAR_EPOCHS
    source = plan.data or "repeated CIFAR-shaped digits"
    return Training("cyclic", plan.model, overrides, epochs, plan.batch_size, dataset, source)
