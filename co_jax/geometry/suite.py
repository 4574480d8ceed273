"""All the scalar measurements in one function, and the sample that keeps them cheap."""

import functools
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np

from co_jax.attacks import DF_INF_1, in_norm
from co_jax.attacks.deepfool import CPU_CHUNK, DeepFool
from co_jax.attacks.linearized import runner_up_margin
from co_jax.geometry.measurements import (
    DISTORTION_POINTS,
    LocalGradients,
    deepfool_statistics,
    distorted_share,
    draw_statistics,
    nearby_points,
    two_draws,
)
from co_jax.geometry.rays import Ray, logits_along
from co_jax.hardware import Precision
from co_jax.network import in_precision, products_in
from co_jax.norms import NORMS, NormName
from co_jax.ops.images import keep_in_range
from co_jax.ops.losses import cross_entropy, input_gradient, is_correct
from co_jax.types import Array, Attack, Batch, Classifier, Scalar, Statistics

RAY_FRACTIONS = tuple(tenths / 10 for tenths in range(11))
RAYS = ("fgsm", "df_inf_1")

# Costs in passes of one image through the network, forward or backward to the input.
_GRADIENT = 2
_PGD_10 = 10 * _GRADIENT + 1


def ray_name(ray: str, fraction: float) -> str:
    """The name of the accuracy at x + kδ, such as `fgsm_ray_0.2`."""
    return f"{ray}_ray_{fraction:.1f}"


def measure(
    key: Array,
    classifier: Classifier,
    batch: Batch,
    epsilon: Scalar,
    attack: Attack | None,
    search_precision: Precision = "float32",
    norm: NormName = "linf",
) -> Statistics:
    """Every scalar measurement; those of the training attack only if there is one.

    Under `jax.jit`, `classifier` is a pytree, and `attack` and `search_precision` are static.
    Measurements share passes where they can, as each copy of the network is compiled anew.

    Args:
        key: A JAX random key.
        classifier: Maps images in [0, 1] to logits.
        batch: The images, with their labels.
        epsilon: The radius.
        attack: The training attack, or None.
        search_precision: What the attacks search in.
        norm: `linf` or `l2`, which is static too. In L2, FGSM and DF∞-1 take their L2 forms.
    """
    chex.assert_equal_shape_prefix([batch.images, batch.labels], 1)
    noise_key, _, attack_key = jax.random.split(key, 3)
    count, few = len(batch.labels), _distortion_examples(len(batch.labels))
    gradients, clean, df_inf_1 = _first_gradients(noise_key, classifier, batch, epsilon, norm)
    fgsm = keep_in_range(epsilon * NORMS[norm].steepest(gradients.at_image), batch.images)
    rays = [
        Ray(fgsm, RAY_FRACTIONS),
        Ray(df_inf_1, RAY_FRACTIONS),
        Ray(fgsm[:few], tuple(np.linspace(0, 1, DISTORTION_POINTS))),
    ]
    if attack:
        with products_in(search_precision):
            fast = in_precision(classifier, search_precision)
            draws = two_draws(attack_key, fast, batch, epsilon, attack)
        rays.append(Ray(draws.delta[0], (1.0,), is_exact=True))
    logits = logits_along(rays, classifier, batch, 2 * count, search_precision)
    return {
        **deepfool_statistics(classifier, batch),
        "gradient_length": gradients.length,
        "gradient_alignment": gradients.alignment,
        "distortion": distorted_share(is_correct(logits[2], batch.labels[:few])),
        **(draw_statistics(draws, clean, logits[3][0], batch.labels, norm) if attack else {}),
        **{
            ray_name(ray, fraction): accuracy
            for ray, along in zip(RAYS, logits, strict=False)
            for fraction, accuracy in zip(
                RAY_FRACTIONS, jnp.mean(is_correct(along, batch.labels), axis=1), strict=True
            )
        },
    }


def _first_gradients(
    key: Array, classifier: Classifier, batch: Batch, epsilon: Scalar, norm: NormName
) -> tuple[LocalGradients, Array, Array]:
    """The local gradients, the images' logits and DF∞-1's perturbation, from one pass."""
    images, count = batch.images, len(batch.labels)

    def losses(logits: Array) -> Array:
        entropies = cross_entropy(logits[count:], jnp.tile(batch.labels, 2))
        return jnp.concatenate([runner_up_margin(logits[:count]), entropies])

    points = jnp.concatenate([images, images, nearby_points(key, images, epsilon, norm)])
    logits, gradients = input_gradient(classifier, points, losses)
    of_margin, *local = jnp.split(gradients, 3)
    df_inf_1 = in_norm(DF_INF_1, norm).advance(0.0, logits[:count], of_margin, images, epsilon)
    return LocalGradients(*local), logits[:count], df_inf_1


@functools.cache
def sample_size(monitor_examples: int) -> int:
    """The most images, but at least 1, on which `measure` costs no more than the PGD-10 monitor.

    It assumes the worst: DF² takes every step on every image, and the training attack is PGD-10.

    Args:
        monitor_examples: The images that the monitor attacks.
    """
    budget = _PGD_10 * monitor_examples
    return max((n for n in range(1, monitor_examples) if _passes(n) <= budget), default=1)


def _distortion_examples(examples: int) -> int:
    return math.ceil(examples / 4)


def _passes(examples: int) -> int:
    deepfool = DeepFool()
    chunk = min(CPU_CHUNK, examples)
    deepfool_passes = math.ceil(examples * (deepfool.steps + 1) / chunk) * chunk * _GRADIENT
    gradients = 3 * _GRADIENT  # at the image, nearby, and DF∞-1's
    rays = len(RAYS) * len(RAY_FRACTIONS)
    attack = 2 * _PGD_10 + 2  # two draws, and the two losses
    return (
        deepfool_passes
        + examples * (gradients + rays + attack)
        + _distortion_examples(examples) * DISTORTION_POINTS
    )
