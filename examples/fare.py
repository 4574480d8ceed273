"""FARE (Schlarmann et al. 2024) with one step: a pretrained encoder is made robust without labels.

python -m experiments.train --method=examples/fare.py:method --model=vit --weights=ENCODER \\
    --epsilon=4/255 --set=optimizer.kind=adamw --set=optimizer.learning_rate=1e-5 \\
    --set=optimizer.frozen=head
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from co_jax.attacks import UNIFORM, SignStep
from co_jax.learner import Learner, LiveClassifier
from co_jax.network import TrainedClassifier
from co_jax.types import Array, Batch, Scalar, Statistics, Task


@dataclass(frozen=True)
class Fare:
    """The embedding of x + δ stays near the original encoder's of x. Labels only monitor."""

    attack: SignStep = SignStep(UNIFORM, step=1.25)
    layer: str = "norm"  # a ViT's class token, before its head

    def init(self, task: Task) -> TrainedClassifier:
        return task.classifier  # the original encoder

    def step(
        self, key: Array, learner: Learner, state: TrainedClassifier, batch: Batch, epsilon: Scalar
    ) -> tuple[Learner, TrainedClassifier, Statistics]:
        images, target = batch.images, state.intermediates(batch.images)[self.layer]

        def distance(model: LiveClassifier, delta: Array) -> Array:
            embedding = model.intermediates(images + delta)[self.layer]
            return jnp.sum((embedding - target) ** 2) / len(images)

        start = self.attack.start(key, images, epsilon)
        gradient = jax.grad(distance, argnums=1)(learner.classifier, start)
        delta = self.attack.advance(start, jnp.sign(gradient), images, epsilon)
        only_features = lambda model, _: (distance(model, delta), None)  # noqa: E731
        learner, descent = learner.descend(
            images + delta, batch.labels, only_features, loss=jnp.zeros_like
        )
        return learner, state, descent.statistics


method = Fare()
