"""Per-image losses, and their gradients with respect to the input."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from co_jax.types import Array, Classifier


def cross_entropy(logits: Array, labels: Array, smoothing: float = 0.0) -> Array:
    """`smoothing` is the mass spread evenly over all classes, as in PyTorch."""
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), smoothing)
    return optax.softmax_cross_entropy(logits, targets)


def divergence(reference: Array, logits: Array) -> Array:
    """KL(softmax(reference) ‖ softmax(logits))."""
    logs = jax.nn.log_softmax(reference)
    return jnp.sum(jnp.exp(logs) * (logs - jax.nn.log_softmax(logits)), axis=-1)


def is_correct(logits: Array, labels: Array) -> Array:
    """Whether the label wins. Logits that hold a NaN are never right."""
    return (jnp.argmax(logits, axis=-1) == labels) & ~jnp.any(jnp.isnan(logits), axis=-1)


def accuracy(logits: Array, labels: Array) -> Array:
    return jnp.mean(is_correct(logits, labels))


def input_gradient(
    classifier: Classifier, images: Array, loss: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """The logits, and the gradient of `loss(logits)` summed over the batch.

    A sum, unlike a mean, gives each image the gradient it has alone, however large the batch.
    """

    def total(inputs: Array) -> tuple[Array, Array]:
        logits = classifier(inputs)
        return jnp.sum(loss(logits)), logits

    gradient, logits = jax.grad(total, has_aux=True)(images)
    return logits, gradient


def loss_gradient(
    classifier: Classifier, images: Array, labels: Array, smoothing: float = 0.0
) -> tuple[Array, Array]:
    """The logits, and the input gradient of the cross-entropy."""
    return input_gradient(classifier, images, lambda z: cross_entropy(z, labels, smoothing))


def logit_of(logits: Array, classes: Array) -> Array:
    return jnp.take_along_axis(logits, classes[:, None], axis=1)[:, 0]


def rival_leads(logits: Array, labels: Array) -> Array:
    """Each class's logit less the label's, and -inf for the label itself."""
    is_label = jax.nn.one_hot(labels, logits.shape[1], dtype=bool)
    return jnp.where(is_label, -jnp.inf, logits - logit_of(logits, labels)[:, None])


def margin(logits: Array, labels: Array) -> Array:
    """The best rival's lead over the label: positive where the image is wrong."""
    return jnp.max(rival_leads(logits, labels), axis=1)


def log_odds(logits: Array, labels: Array) -> Array:
    """log((1 - p) / p), of which the cross-entropy is the softplus.

    The two rank points alike and their gradients have the same signs, but this one's does not
    round to zero when the softmax saturates.
    """
    return jax.nn.logsumexp(rival_leads(logits, labels), axis=1)
