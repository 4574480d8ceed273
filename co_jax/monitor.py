"""Accuracies and geometry during training. Measuring draws its own keys and changes no state."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from co_jax import devices, geometry
from co_jax.attacks import FGSM, PGD
from co_jax.data.batches import Examples
from co_jax.keys import derive, key_for
from co_jax.losses import is_correct
from co_jax.trainer import Trainer
from co_jax.types import Array, Attack, Classifier, PyTree, Statistics

Row = dict[str, Any]
PGD_10 = PGD(steps=10, step=0.25)


def count_correct(
    attack: Attack | None,
    size: int,
    classifier: Classifier,
    examples: Examples,
    first: Array,
    seed: Array,
    epsilon: Array,
) -> Statistics:
    """Counts over `size` images from `first` on. Places past the end are masked."""
    places = first + jnp.arange(size)
    batch = devices.split_by_image(examples.batch(places % len(examples.labels)))
    key = key_for(seed, first, "monitor")

    def withstands(one: Attack) -> Array:
        found = one(derive(key, "attack"), classifier, batch, epsilon)
        return is_correct(classifier(batch.images + found.delta), batch.labels)

    clean = is_correct(classifier(batch.images), batch.labels)
    right = {"clean_accuracy": clean, "fgsm_accuracy": withstands(FGSM)}
    right["pgd_accuracy"] = clean & PGD_10.is_survived(key, classifier, batch, epsilon)
    if attack is not None:
        own = right["fgsm_accuracy"] if attack == FGSM else withstands(attack)
        right["training_attack_accuracy"] = own
    return {name: jnp.sum(each & (places < len(examples.labels))) for name, each in right.items()}


def measure_sample(
    attack: Attack | None,
    size: int,
    classifier: Classifier,
    examples: Examples,
    seed: Array,
    epsilon: Array,
) -> Statistics:
    batch = examples.batch(jnp.arange(size))
    return geometry.measure(key_for(seed, 0, "geometry"), classifier, batch, epsilon, attack)


@functools.cache
def _compiled(function: Callable[..., Statistics], deterministic: bool) -> Any:
    return devices.jit(function, deterministic, static_argnums=(0, 1))


class Monitor:
    """Uses the same images and noise every time, so that a change in a curve is the model's."""

    def __init__(
        self, trainer: Trainer, examples: int | None = None, sample: int | None = None
    ) -> None:
        self.trainer = trainer
        self.examples = devices.replicate(trainer.monitored.first(examples))
        self.count = len(self.examples.labels)
        self.sample = min(sample or geometry.sample_size(self.count), self.count)
        batches = math.ceil(self.count / max(trainer.config.batch_size, 100))
        self.batch_size = math.ceil(self.count / batches)

    def accuracies(
        self, variables: PyTree, attack: Attack | None, cancelled: Callable[[], bool] = bool
    ) -> Row | None:
        """None if `cancelled` says so between two batches."""
        counts: Counter[str] = Counter()
        for first in range(0, self.count, self.batch_size):
            if cancelled():
                return None
            counted = self._run(count_correct, attack, self.batch_size, variables, np.int32(first))
            counts.update({name: int(count) for name, count in counted.items()})
        names = ("clean_accuracy", "fgsm_accuracy", "pgd_accuracy", "training_attack_accuracy")
        return {name: counts[name] / self.count if name in counts else None for name in names}

    def geometry(self, variables: PyTree) -> Row:
        values = self._run(
            measure_sample, self.trainer.config.method.attack, self.sample, variables
        )
        return {name: float(value) for name, value in values.items()}

    def _run(
        self, function: Any, attack: Attack | None, size: int, variables: PyTree, *extra: Any
    ) -> Statistics:
        trainer = self.trainer
        classifier = trainer.program.network.classifier(variables)
        arguments = (classifier, self.examples, *extra, trainer.seed, trainer.epsilon)
        with jax.default_matmul_precision("highest"):
            return _compiled(function, trainer.config.deterministic)(attack, size, *arguments)
