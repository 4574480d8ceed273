"""Data of the right shape and size, for a benchmark that downloads nothing."""

import dataclasses

import numpy as np

from co_jax.data import Dataset
from co_jax.data.dataset import from_arrays


def random_cifar() -> Dataset:
    rng = np.random.default_rng(0)
    images, labels = rng.integers(0, 256, (10_010, 32, 32, 3), np.uint8), np.arange(10_010) % 10
    return from_arrays((images[:-10], labels[:-10]), (images[-10:], labels[-10:]))


def cifar_shaped(digits: Dataset) -> Dataset:
    train, test = (
        np.pad(images, [(0, 0), (2, 2), (2, 2), (0, 0)]).repeat(3, axis=3)
        for images in (digits.train_images, digits.test_images)
    )
    return dataclasses.replace(digits, train_images=train, test_images=test)


def with_test_images(dataset: Dataset, count: int) -> Dataset:
    """With `count` test images, repeated in their order."""
    chosen = np.arange(count) % len(dataset.test_labels)
    return dataclasses.replace(
        dataset, test_images=dataset.test_images[chosen], test_labels=dataset.test_labels[chosen]
    )
