"""Measurements of your own: the loss's curvature, and the size of each layer's output.

python -m experiments.train --recipe=demo --method=fgsm \\
    --measurement=examples/measurements.py:curvature
"""

import jax
import jax.numpy as jnp
import optax

from co_jax.attacks import FGSM, in_norm
from co_jax.network import TrainedClassifier
from co_jax.types import Array, Batch, Scalar, Statistics


def curvature(
    key: Array, classifier: TrainedClassifier, batch: Batch, epsilon: Scalar, norm: str = "linf"
) -> Statistics:
    """How fast the input gradient changes along FGSM's step δ: |g(x + δ) - g(x)| / |δ|.

    It is a finite difference, as a ReLU network's own second derivative misses its kinks.
    """

    def loss(images: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(
            classifier(images), batch.labels
        ).sum()

    here = jax.grad(loss)(batch.images)
    step = epsilon * in_norm(FGSM, norm).heading(key, here)
    change = jax.grad(loss)(batch.images + step) - here
    return {"curvature": jnp.mean(lengths(change) / jnp.maximum(lengths(step), 1e-12))}


def activation_norms(
    key: Array, classifier: TrainedClassifier, batch: Batch, epsilon: Scalar
) -> Statistics:
    """The mean L2 length of the output of each layer that is not inside another."""
    outputs = classifier.intermediates(batch.images)
    return {f"norm/{name}": jnp.mean(lengths(x)) for name, x in outputs.items() if "/" not in name}


def lengths(values: Array) -> Array:
    return jnp.linalg.norm(values.reshape(len(values), -1), axis=1)
