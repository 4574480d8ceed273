"""NuAT: a nuclear-norm penalty, in the attack and the loss (Sriramanan et al. 2021)."""

from dataclasses import dataclass

import jax.numpy as jnp

from co_jax._core.keys import derive
from co_jax._core.losses import cross_entropy, input_gradient
from co_jax.attacks import SignStep, Start
from co_jax.errors import require_positive
from co_jax.learner import Learner
from co_jax.methods.adversarial import size_statistics
from co_jax.methods.penalties import Weight, weight_at
from co_jax.types import Array, Batch, Classifier, Scalar, Statistics, Task


def nuclear_norm(logits: Array) -> Array:
    """The sum of the singular values, divided by the batch size."""
    return jnp.sum(jnp.linalg.svdvals(logits)) / len(logits)


@dataclass(frozen=True)
class NuclearNorm:
    """CE(f(x), y) + λ Nuc(f(x) - f(x + δ)). On odd batches the attack maximises Nuc too."""

    attack: SignStep = SignStep(Start("corner", radius=0.5))
    weight: Weight = 4.5
    ramp: float = 0.9  # the fraction of the run over which λ rises from 0

    def __post_init__(self) -> None:
        require_positive(self, "ramp")

    def init(self, task: Task) -> None:
        return None

    def step(
        self, key: Array, learner: Learner, state: None, batch: Batch, epsilon: Scalar
    ) -> tuple[Learner, None, Statistics]:
        images, labels, _ = batch
        weight = weight_at(self.weight, epsilon) * jnp.minimum(learner.progress / self.ramp, 1)
        is_odd = learner.step % learner.steps_per_epoch % 2
        clean_logits = learner.classifier(images)

        def objective(logits: Array) -> Array:
            loss = cross_entropy(logits, labels, self.attack.label_smoothing)
            return loss + is_odd * weight * nuclear_norm(clean_logits - logits)

        start = self.attack.start(derive(key, "attack"), images, epsilon)
        _, gradient = input_gradient(learner.classifier, images + start, objective)
        delta = self.attack.advance(start, jnp.sign(gradient), images, epsilon)

        def penalty(classifier: Classifier, logits: Array) -> tuple[Array, None]:
            return weight * nuclear_norm(logits - classifier(images + delta)), None

        learner, descent = learner.descend(images, labels, penalty)
        return learner, None, descent.statistics | size_statistics(delta)
