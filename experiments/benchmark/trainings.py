"""The training runs behind the whole jobs: their size, and how each side is told of them."""

import dataclasses
from pathlib import Path

from co_jax.data import Dataset, load_dataset
from co_jax.data.augmentation import Augmentation
from co_jax.errors import require
from co_jax.methods import Adversarial
from co_jax.optimizers import Optimizer
from co_jax.options.config import Config
from co_jax.options.presets import CYCLIC, RECIPES, WONG_RS_FGSM
from co_jax.training.robustness import STRONG, STRONG_SAMPLE
from experiments.accelerator_check.training import Training, resized
from experiments.benchmark.jobs import TrainingJob
from experiments.benchmark.ours import step_job
from experiments.benchmark.plan import Request
from experiments.benchmark.stand_ins import cifar_shaped, with_test_images

# Wong, Rice and Kolter's of 2020, on all the training images, with no monitor.
WONG = dataclasses.replace(CYCLIC, method=Adversarial(WONG_RS_FGSM), epochs=15, validation=0)


def rival_job(config: Config, dataset: Dataset, data: Path, workdir: Path) -> TrainingJob:
    optimizer, shown = config.optimizer, config.augmentation
    assert isinstance(optimizer, Optimizer) and config.validation is not None
    schedule = optimizer.schedule
    require(
        (schedule.between, schedule.stairs, optimizer.lowest_momentum) == ("linear", None, None)
        and shown == Augmentation(shown.padding, shown.flip)
        and not (optimizer.clip_norm or optimizer.kind == "adamw" or config.awp or config.guard),
        f"The PyTorch script cannot do all the work of the {config.recipe} recipe. Pass --alone.",
    )
    settings = {
        field.name: getattr(config.model, field.name)
        for field in dataclasses.fields(config.model)
        if field.name not in ("dtype", "name", "parent")
    }
    settings["image_shape"] = dataset.train_images.shape[1:]
    settings["num_classes"] = dataset.num_classes
    return TrainingJob(
        data=str(data),
        workdir=str(workdir),
        model=config.model_name,
        model_settings=settings,
        standardize=config.standardize,
        validation=config.validation,
        epochs=config.epochs,
        rate_at=schedule.at,
        rate_factors=schedule.factors,
        step=step_job(config),
        epsilon_warmup=config.epsilon_warmup,
        average_decay=config.average_decay,
        monitored=min(config.monitor_examples or config.validation, config.validation),
        strong_sample=STRONG_SAMPLE,
        strong_steps=STRONG.steps,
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
    return Training("mnist", None, (), plan.epochs, plan.batch_size, dataset, source)


def cifar_training(recipe: str, plan: Request, given: Dataset | None) -> Training:
    """The recipe with its own network."""
    count = plan.train_examples or (len(given.train_labels) if given else 50_000)
    dataset = resized(given, count) if given else cifar_shaped(repeated_digits(count))
    source = plan.data or "repeated CIFAR-shaped digits"
    return Training(recipe, None, plan.overrides, plan.epochs, plan.batch_size, dataset, source)


def whole_epochs(config: Config) -> int:
    """What a shortened run is scaled up to."""
    return max(config.epochs, RECIPES[config.recipe].config.epochs)
