"""A small network learns where each attack starts, after FGSM-SDI (Jia et al. 2022)."""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from co_jax.attacks import SignStep
from co_jax.learner import Learner
from co_jax.ops.losses import cross_entropy
from co_jax.types import Array, Batch, PyTree, Scalar, Statistics, Task


@dataclass(frozen=True)
class LearnedStart:
    attack: SignStep = SignStep()
    rate: float = 1e-3  # of the generator's own optimiser

    def generator(self, channels: int) -> nn.Module:
        return nn.Sequential([nn.Conv(16, (3, 3)), nn.relu, nn.Conv(channels, (3, 3)), nn.tanh])

    def init(self, task: Task) -> PyTree:
        weights = self.generator(task.batch_shape[-1]).init(task.key, jnp.zeros(task.batch_shape))
        return {"weights": weights, "optimizer": optax.adam(self.rate).init(weights)}

    def step(
        self, key: Array, learner: Learner, state: PyTree, batch: Batch, epsilon: Scalar
    ) -> tuple[Learner, PyTree, Statistics]:
        images, labels, _ = batch

        def start_of(weights: PyTree) -> Array:
            return epsilon * jnp.asarray(self.generator(images.shape[-1]).apply(weights, images))

        start, pull_back = jax.vjp(start_of, state["weights"])
        logits, gradient = self.attack.probe(learner.classifier, batch, start)
        # That one gradient moves the images, and the generator up the loss.
        delta = self.attack.advance(start, jnp.sign(gradient), images, epsilon)
        updates, moments = optax.adam(self.rate).update(*pull_back(-gradient), state["optimizer"])
        state = {"weights": optax.apply_updates(state["weights"], updates), "optimizer": moments}
        learner, descent = learner.descend(images + delta, labels)
        start_loss = cross_entropy(logits, labels).mean()
        return learner, state, descent.statistics | {"start_loss": start_loss}


method = LearnedStart()
