"""Data of the right shape and size, for a benchmark that downloads nothing."""

import dataclasses

import numpy as np

from co_jax.data import Dataset
from co_jax.data.dataset import from_arrays


def random_cifar() -> Dataset:
    rng = np.random.default_rng(0)
    images, labels = rng.integers(0, 256, (10_010, 32, 32, 3), np.uint8), np.arange(10_010) % 10
    return from_arrays((images[:-10], labels[:-10]), (images[-10:], labels[-10:]))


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
