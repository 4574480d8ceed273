"""All the scalar measurements in one function, and the sample that keeps them cheap."""

import math

import chex
import jax
import jax.numpy as jnp

from co_jax.attacks import DF_INF_1
from co_jax.attacks.deepfool import DeepFool
from co_jax.geometry.measurements import (
    DISTORTION_POINTS,
    attack_statistics,
    correct_along_ray,
    deepfool_statistics,
    distortion,
    local_gradients,
)
from co_jax.images import keep_in_range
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
    key: Array, classifier: Classifier, batch: Batch, epsilon: Scalar, attack: Attack | None
) -> Statistics:
    """Every scalar measurement; those of the training attack only if there is one.

    Under `jax.jit`, `classifier` is a pytree and `attack` is static.
    """
    chex.assert_equal_shape_prefix([batch.images, batch.labels], 1)
    noise_key, ray_key, attack_key = jax.random.split(key, 3)
    gradients = local_gradients(noise_key, classifier, batch, epsilon)
    fgsm = keep_in_range(epsilon * jnp.sign(gradients.at_image), batch.images)
    df_inf_1 = DF_INF_1(ray_key, classifier, batch, epsilon).delta

    # Both rays share one loop, since each copy of the network in the graph is compiled anew.
    twice = jax.tree.map(lambda x: jnp.concatenate([x, x]), batch)
    correct = correct_along_ray(classifier, twice, jnp.concatenate([fgsm, df_inf_1]), RAY_FRACTIONS)
    accuracies = jnp.mean(correct.reshape(len(RAY_FRACTIONS), len(RAYS), -1), axis=2)
    few = jax.tree.map(lambda x: x[: _distortion_examples(len(x))], (batch, fgsm))
    return {
        **deepfool_statistics(classifier, batch),
        "gradient_length": gradients.length,
        "gradient_alignment": gradients.alignment,
        "distortion": distortion(classifier, *few),
        **(attack_statistics(attack_key, classifier, batch, epsilon, attack) if attack else {}),
        **{
            ray_name(ray, fraction): accuracies[row, column]
            for column, ray in enumerate(RAYS)
            for row, fraction in enumerate(RAY_FRACTIONS)
        },
    }


def sample_size(monitor_examples: int) -> int:
    """The most images, but at least 1, on which `measure` costs no more than the PGD-10 monitor.

    It assumes the worst: DF² takes every step on every image, and the training attack is PGD-10.
    """
    budget = _PGD_10 * monitor_examples
    return max((n for n in range(1, monitor_examples) if _passes(n) <= budget), default=1)


def _distortion_examples(examples: int) -> int:
    return math.ceil(examples / 4)


def _passes(examples: int) -> int:
    deepfool = DeepFool()
    chunk = min(deepfool.chunk_size, examples)
    deepfool_passes = math.ceil(examples * (deepfool.steps + 1) / chunk) * chunk * _GRADIENT
    gradients = 3 * _GRADIENT  # at the image, nearby, and DF∞-1's
    rays = len(RAYS) * len(RAY_FRACTIONS)
    attack = 2 * _PGD_10 + 2  # two draws, and the two losses
    return (
        deepfool_passes
        + examples * (gradients + rays + attack)
        + _distortion_examples(examples) * DISTORTION_POINTS
    )
