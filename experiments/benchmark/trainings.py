"""The two training runs behind the whole jobs: their size, and how each side is told of them."""

import dataclasses
from pathlib import Path
from typing import Any

from co_jax.data import Dataset, load_dataset
from co_jax.optimizers import Optimizer
from experiments.accelerator_check.training import CIFAR_EPOCHS, Training, resized
from experiments.benchmark.jobs import TrainingJob
from experiments.benchmark.ours import step_job
from experiments.benchmark.plan import Request
from experiments.benchmark.stand_ins import cifar_shaped, with_test_images

# About a minute on two cores, where the full job takes hours.
CPU_CIFAR_IMAGES, CPU_CIFAR_OVERRIDES = 1_560, ("model.width=16",)


def rival_job(training: Training, data: Path, workdir: Path) -> TrainingJob:
    config = training.config
    attack: Any = config.method.attack
    assert isinstance(config.optimizer, Optimizer)
    schedule, is_adam = config.optimizer.schedule, config.optimizer.kind == "adam"
    assert schedule.between == "linear" and schedule.stairs is None
    settings = {
        field.name: getattr(config.model, field.name)
        for field in dataclasses.fields(config.model)
        if field.name not in ("dtype", "name", "parent")
    }
    settings["image_shape"] = training.dataset.train_images.shape[1:]
    settings["num_classes"] = training.dataset.num_classes
    return TrainingJob(
        data=str(data),
        workdir=str(workdir),
        model=training.model,
        model_settings=settings,
        standardize=config.standardize,
        validation=training.validation,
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
