"""Predicted classes on the plane through an image, spanned by its DF² and attack perturbations."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from co_jax import hardware
from co_jax.attacks.deepfool import DeepFool
from co_jax.data.pictures import Pictures
from co_jax.geometry.grids import classes_on_grid
from co_jax.geometry.measurements import correct_along_ray
from co_jax.ops.images import direction, joined, length, per_image, rows, to_unit_range
from co_jax.types import Array, Attack, Batch, Classifier, Scalar, as_pytree

RESOLUTION = 128
_CANDIDATES = 64  # the images that choose_image looks at
_FIRST_POINTS = 16  # along each side, at least, are classified before a CPU refines the grid
_PARALLEL = 1e-3  # the sine below which a vector gives no new direction


class Window(NamedTuple):
    """Both axes run from `low` to `high`, in L2 distance from the image."""

    low: float
    high: float


@dataclasses.dataclass(frozen=True, eq=False)
class CrossSection:
    classes: np.ndarray  # [i, j] lies at (coordinates[j], coordinates[i])
    window: Window
    deepfool: np.ndarray  # the DF² perturbation's two coordinates; the second is 0
    attack: np.ndarray  # the attack's
    label: int
    prediction: int  # at the image. If it is wrong, DF² leads out of the wrong class.
    spanned: bool  # False if the vectors are parallel or zero, so that an axis is arbitrary

    @property
    def coordinates(self) -> np.ndarray:
        return np.linspace(*self.window, len(self.classes))


class _Plane(NamedTuple):
    axes: Array  # two orthonormal images
    vectors: Array  # a row of coordinates for DF², and one for the attack
    converged: Array
    prediction: Array
    spanned: Array


def cross_section(
    key: Array,
    classifier: Classifier,
    image: ArrayLike,
    label: int,
    epsilon: Scalar,
    attack: Attack,
    window: Window | None = None,
    resolution: int = RESOLUTION,
) -> CrossSection:
    """The section through one image in [0, 1]. Points of the plane are not clipped to that range.

    Give every frame of a sequence the same `key`, and one `window` from `choose_window`.

    Args:
        key: A JAX random key.
        classifier: Maps images in [0, 1] to logits.
        image: One image, without a batch axis.
        label: Its class.
        epsilon: The radius.
        attack: Gives the second vector.
        window: The part of the plane to show; by default around both vectors.
        resolution: The points along each side.
    """
    classifier, image = as_pytree(classifier), jnp.asarray(image)
    plane = _plane(key, classifier, image, int(label), epsilon, attack)
    window = window or _window([plane])
    classes = _classify(classifier, image, plane, np.linspace(*window, resolution))
    deepfool, second = np.asarray(plane.vectors)
    return CrossSection(
        classes.astype(np.int32),
        window,
        deepfool,
        second,
        int(label),
        int(plane.prediction),
        bool(plane.spanned),
    )


def choose_window(
    key: Array,
    classifiers: Iterable[Classifier],
    image: ArrayLike,
    label: int,
    epsilon: Scalar,
    attack: Attack,
) -> Window:
    """A window that shows both vectors for each classifier, such as those before and after.

    Args:
        key: A JAX random key.
        classifiers: The models that the window must suit.
        image: One image, without a batch axis.
        label: Its class.
        epsilon: The radius.
        attack: Gives the second vector.
    """
    return _window(
        _plane(key, as_pytree(classifier), jnp.asarray(image), int(label), epsilon, attack)
        for classifier in classifiers
    )


def section_series(
    classifiers: Iterable[Classifier],
    ends: Iterable[Classifier],
    pixels: np.ndarray,
    label: int,
    epsilon: Scalar,
    attack: Attack,
    resolution: int = RESOLUTION,
) -> Iterator[CrossSection]:
    """Each classifier's section through one uint8 image, in one window that suits the `ends`."""
    key, subject = jax.random.key(0), (to_unit_range(jnp.asarray(pixels)), label, epsilon, attack)
    window = choose_window(key, ends, *subject)
    return (cross_section(key, each, *subject, window, resolution) for each in classifiers)


def choose_image(
    ends: Sequence[Classifier],
    pixels: np.ndarray | Pictures,
    labels: np.ndarray,
    epsilon: Scalar,
    attack: Attack,
) -> tuple[int, str]:
    """An image that shows how the last model differs from the first, and how it was chosen."""
    count = min(len(labels), _CANDIDATES)
    images = to_unit_range(jnp.asarray(pixels[:count]))
    batch = Batch(images, jnp.asarray(labels[:count]), jnp.arange(count))
    rays = [np.asarray(_right_along(as_pytree(each), batch, epsilon, attack)) for each in ends]
    before, after = rays[0], rays[-1]
    right = before[0] & after[0]
    was_distorted, is_distorted = (ray[-1] & ~ray.all(axis=0) for ray in (before, after))
    is_worse = after.sum(axis=0) < before.sum(axis=0)
    kinds = {
        "newly right at both ends of the attack but wrong in between": (
            right & is_distorted & ~was_distorted
        ),
        "still right, but wrong along more of the attack than before": right & is_worse,
        "right before and after": right,
        "right before or after": before[0] | after[0],
    }
    for kind, fits in kinds.items():
        if fits.any():
            typical = f"That holds for {fits.sum()} of the first {count} test images."
            return int(fits.argmax()), f"It is the first image that is {kind}. {typical}"
    return 0, f"None of the first {count} test images is classified correctly."


@functools.partial(jax.jit, static_argnames="attack", compiler_options=hardware.lightly())
def _right_along(classifier: Classifier, batch: Batch, epsilon: Scalar, attack: Attack) -> Array:
    delta = attack(jax.random.key(0), classifier, batch, epsilon).delta
    return correct_along_ray(classifier, batch, delta, [0, 0.25, 0.5, 0.75, 1])


def _window(planes: Iterable[_Plane]) -> Window:
    # A search that failed may have wandered anywhere, and would shrink all else to a dot.
    tips = np.concatenate([plane.vectors[0 if plane.converged else 1 :] for plane in planes])
    # Lengths rather than coordinates: the vectors turn between the models that were given.
    reach = float(np.max(np.hypot(*tips.T))) or 1.0
    return Window(min(float(tips.min()), 0.0) - 0.5 * reach, 1.3 * reach)


@functools.partial(jax.jit, static_argnames="attack", compiler_options=hardware.lightly())
def _plane(
    key: Array, classifier: Classifier, image: Array, label: int, epsilon: Scalar, attack: Attack
) -> _Plane:
    chex.assert_type(image, float)
    attack_key, spare_key = jax.random.split(key)
    batch = Batch(image[None], jnp.array([label]), jnp.zeros(1, jnp.int32))
    crossing = DeepFool()(classifier, batch.images)
    delta = attack(attack_key, classifier, batch, epsilon).delta
    vectors = jnp.nan_to_num(rows(jnp.concatenate([crossing.delta, delta])))

    # Gram-Schmidt, with random directions to stand in for vectors that give none.
    spares = jax.random.normal(spare_key, vectors.shape)
    candidates = direction(jnp.concatenate([vectors, spares]))
    first = candidates[jnp.argmax(length(candidates) > 0)]
    rest = candidates - jnp.sum(candidates * first, axis=1, keepdims=True) * first
    chosen = jnp.argmax(length(rest) > _PARALLEL)
    axes = jnp.stack([first, direction(rest)[chosen]])
    return _Plane(
        axes.reshape(2, *image.shape),
        jnp.matmul(vectors, axes.T, precision="highest").at[0, 1].set(0),
        crossing.converged[0],
        jnp.argmax(classifier(batch.images)[0]),
        spanned=chosen == 1,
    )


def _classify(
    classifier: Classifier, image: Array, plane: _Plane, coordinates: np.ndarray
) -> np.ndarray:
    """An accelerator takes every point. On a CPU that would cost a ResNet minutes."""
    stride, width = (1, 256) if hardware.is_accelerator() else (_cpu_stride(len(coordinates)), 32)
    classifier = jax.device_put(classifier)

    def logits_at(down: np.ndarray, across: np.ndarray) -> np.ndarray:
        places = np.stack([coordinates[across], coordinates[down]], axis=1).astype(np.float32)
        batches = np.resize(places, (math.ceil(len(places) / width), width, 2))
        queued = [_logits_at(classifier, image, plane.axes, batch) for batch in batches]
        return joined(jax.device_get(queued), len(places))

    return classes_on_grid(logits_at, _beside_vectors(plane, coordinates), stride)


def _cpu_stride(resolution: int) -> int:
    return 2 ** max(math.floor(math.log2(resolution / _FIRST_POINTS)), 0)


def _beside_vectors(plane: _Plane, coordinates: np.ndarray) -> np.ndarray:
    """The points along both vectors, which is where a collapse opens its small wrong regions."""
    grid = np.stack(np.meshgrid(coordinates, coordinates), axis=-1)[:, :, None]
    tips = np.asarray(plane.vectors)
    along = np.sum(grid * tips, axis=-1) / np.maximum(np.sum(tips**2, axis=-1), 1e-30)
    distances = np.linalg.norm(grid - np.clip(along, 0, 1)[..., None] * tips, axis=-1)
    return distances.min(axis=-1) <= 1.5 * np.ptp(coordinates) / len(coordinates)


@jax.jit
def _logits_at(classifier: Classifier, image: Array, axes: Array, places: Array) -> Array:
    first, second = (per_image(each, axes) for each in places.T)
    return classifier(image + first * axes[0] + second * axes[1])
