"""The loss around one image."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from co_jax.norms import NORMS, NormName
from co_jax.ops.losses import cross_entropy, is_correct, loss_gradient
from co_jax.types import Array, Classifier, Scalar

SURFACE_STEPS = np.linspace(-1, 1, 17)  # along each direction, in multiples of ε


class LossSurface(NamedTuple):
    """[i, j] lies `SURFACE_STEPS[j]` along the gradient's sign and `[i]` along random signs."""

    loss: Array
    is_right: Array


@functools.partial(jax.jit, static_argnames="norm")
def loss_surface(
    key: Array,
    classifier: Classifier,
    image: Array,
    label: Array,
    epsilon: Scalar,
    norm: NormName = "linf",
) -> LossSurface:
    """The cross-entropy on the plane of FGSM's direction and a random one, clipped to [0, 1].

    Args:
        key: Draws the random direction.
        classifier: Maps images to logits. It is a pytree, as from `co_jax.types.as_pytree`.
        image: One image in [0, 1], without a batch axis.
        label: Its class.
        epsilon: How far each direction goes.
        norm: `linf` or `l2`.
    """
    steps, labels = epsilon * jnp.asarray(SURFACE_STEPS), jnp.full(len(SURFACE_STEPS), label)
    heading = NORMS[norm].steepest(loss_gradient(classifier, image[None], labels[:1])[1])[0]
    line = image + jnp.tensordot(steps, heading, axes=0, precision="highest")
    sideways = NORMS[norm].extreme(key, image[None])[0]

    def along(step: Array) -> LossSurface:
        logits = classifier(jnp.clip(line + step * sideways, 0, 1))
        return LossSurface(cross_entropy(logits, labels), is_correct(logits, labels))

    return jax.lax.map(along, steps)
