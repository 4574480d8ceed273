"""Per-image losses, and their gradients with respect to the input.

A class whose logit is -inf is masked, and each loss is that of a model without it.
Labels are class numbers, or for each image a row of the classes' shares, as CutMix gives.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from co_jax.types import Array, Classifier


def _is_mixed(labels: Array) -> bool:
    return jnp.ndim(labels) > 1 and jnp.issubdtype(labels.dtype, jnp.floating)


def as_targets(labels: Array, classes: int) -> Array:
    """Each class's share of each image."""
    return labels if _is_mixed(labels) else jax.nn.one_hot(labels, classes)


def as_classes(labels: Array) -> Array:
    """The class with the largest share of each image."""
    return jnp.argmax(labels, axis=-1) if _is_mixed(labels) else labels


@jax.custom_jvp
def filled(values: Array, where: Array, value: float) -> Array:
    """`value` in places whose gradient will be zero anyway.

    `jnp.where` would select in the backward pass too, which changes how XLA rounds it.
    """
    return jnp.where(where, value, values)


filled.defjvps(lambda tangent, *_: tangent, None, None)


def _weighted_logs(logits: Array, weights: Array, left_out: Array) -> Array:
    return jnp.sum(weights * filled(jax.nn.log_softmax(logits), left_out, 0.0), axis=-1)


def soft_cross_entropy(logits: Array, labels: Array, targets: Array, shares: Array) -> Array:
    """The targets of masked rivals go to the other classes, in proportion to their `shares`."""
    is_masked = is_masked_rival(logits, labels)
    shares = jnp.where(is_masked, 0, shares)
    lost = jnp.sum(targets, -1, keepdims=True, where=is_masked)
    gained = lost * shares / jnp.maximum(jnp.sum(shares, -1, keepdims=True), 1e-30)
    # A term of its own, so that without a mask the first is compiled, and rounds, as it does alone.
    moved = jnp.where(is_masked, -targets, gained)
    apart = jax.lax.optimization_barrier(logits)
    return -_weighted_logs(logits, targets, is_masked) - _weighted_logs(apart, moved, is_masked)


def is_masked_rival(logits: Array, labels: Array) -> Array:
    return jnp.isneginf(logits) & (as_targets(labels, logits.shape[-1]) == 0)


def cross_entropy(logits: Array, labels: Array, smoothing: float = 0.0) -> Array:
    """For each image.

    Args:
        logits: A row for each image.
        labels: Class numbers, or for each image a row of the classes' shares.
        smoothing: The mass spread evenly over all classes, as in PyTorch.
    """
    targets = optax.smooth_labels(as_targets(labels, logits.shape[-1]), smoothing)
    if isinstance(smoothing, jax.Array) or smoothing:
        return soft_cross_entropy(logits, labels, targets, jnp.ones_like(targets))
    return -_weighted_logs(logits, targets, is_masked_rival(logits, labels))


def divergence(reference: Array, logits: Array) -> Array:
    """KL(softmax(reference) ‖ softmax(logits)), for each image.

    Args:
        reference: The logits to match, such as a teacher's.
        logits: The model's.
    """
    logs = jax.nn.log_softmax(reference)
    log_ratios = filled(logs - jax.nn.log_softmax(logits), jnp.isneginf(reference), 0.0)
    return jnp.sum(jnp.exp(logs) * log_ratios, axis=-1)


def logit_shift(first: Array, second: Array) -> Array:
    """Their difference, in which a masked logit counts as 0."""
    return filled(first, jnp.isneginf(first), 0.0) - filled(second, jnp.isneginf(second), 0.0)


def is_correct(logits: Array, labels: Array) -> Array:
    """Whether the label wins. Logits that hold a NaN are never right.

    Args:
        logits: A row for each image.
        labels: Class numbers, or for each image a row of the classes' shares.
    """
    return (jnp.argmax(logits, axis=-1) == as_classes(labels)) & ~jnp.any(
        jnp.isnan(logits), axis=-1
    )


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
    """Told that no place repeats, a GPU's deterministic kernels need not sort the gradient."""
    return jnp.asarray(logits).at[jnp.arange(len(logits)), classes].get(unique_indices=True)


def highest(logits: Array, count: int) -> list[Array]:
    """Each image's highest logit, its second and so on. `top_k` would sort them all on a GPU."""
    found = []
    for _ in range(count):
        best = jnp.argmax(logits, axis=1)
        found.append(logit_of(logits, best))
        logits = jnp.where(jax.nn.one_hot(best, logits.shape[1], dtype=bool), -jnp.inf, logits)
    return found


def rival_leads(logits: Array, labels: Array) -> Array:
    """Each class's logit less the label's, and -inf for the label itself."""
    labels = as_classes(labels)
    is_no_rival = jax.nn.one_hot(labels, logits.shape[1], dtype=bool) | jnp.isneginf(logits)
    return jnp.where(is_no_rival, -jnp.inf, logits - logit_of(logits, labels)[:, None])


def margin(logits: Array, labels: Array) -> Array:
    """The best rival's lead over the label: positive where the image is wrong."""
    return jnp.max(rival_leads(logits, labels), axis=1)


def log_odds(logits: Array, labels: Array) -> Array:
    """log((1 - p) / p), of which the cross-entropy is the softplus.

    The two rank points alike and their gradients have the same signs, but this one's does not
    round to zero when the softmax saturates.
    """
    odds = jax.nn.logsumexp(rival_leads(logits, labels), axis=1)
    if not _is_mixed(labels):
        return odds
    is_pure = jnp.max(labels, axis=1) == 1
    loss = jnp.where(is_pure, 1.0, cross_entropy(logits, labels))
    return jnp.where(is_pure, odds, loss + jnp.log(-jnp.expm1(-loss)))
