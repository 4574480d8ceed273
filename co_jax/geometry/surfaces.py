"""The loss around one image."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from co_jax.norms import NORMS, NormName
from co_jax.ops.losses import cross_entropy, input_gradient, is_correct, log_odds
from co_jax.types import Array, Classifier, Scalar

SURFACE_STEPS = np.linspace(-1, 1, 17)  # along each direction, in multiples of ε


class LossSurface(NamedTuple):
    """[i, j] lies `SURFACE_STEPS[j]` along the gradient's sign and `[i]` along random signs."""

    loss: Array
    is_right: Array
    log_odds: Array  # against the label. It keeps its shape where the loss rounds to zero.


@functools.partial(jax.jit, static_argnames="norm")
def loss_surface(
    key: Array,
    classifier: Classifier,
    image: Array,
    label: Array,
    epsilon: Scalar,
    norm: NormName = "linf",
) -> LossSurface:
    """The loss on the plane of FGSM's direction and a random one, clipped to [0, 1].

    Args:
        key: Draws the random direction.
        classifier: Maps images to logits. It is a pytree, as from `co_jax.types.as_pytree`.
        image: One image in [0, 1], without a batch axis.
        label: Its class.
        epsilon: How far each direction goes.
        norm: `linf` or `l2`.
    """
    steps, labels = epsilon * jnp.asarray(SURFACE_STEPS), jnp.full(len(SURFACE_STEPS), label)
    gradient = input_gradient(classifier, image[None], lambda z: log_odds(z, labels[:1]))[1]
    heading = NORMS[norm].steepest(gradient)[0]
    line = image + jnp.tensordot(steps, heading, axes=0, precision="highest")
    sideways = NORMS[norm].extreme(key, image[None])[0]

    def along(step: Array) -> LossSurface:
        logits = classifier(jnp.clip(line + step * sideways, 0, 1))
        return LossSurface(
            *(each(logits, labels) for each in (cross_entropy, is_correct, log_odds))
        )

    return jax.lax.map(along, steps)
