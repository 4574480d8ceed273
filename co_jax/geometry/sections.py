"""Predicted classes on the plane through an image, spanned by its DF² and attack perturbations."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from co_jax.attacks.deepfool import DeepFool
from co_jax.images import direction, length, rows, to_unit_range
from co_jax.losses import is_correct
from co_jax.types import Array, Attack, Batch, Classifier, Scalar, as_pytree

RESOLUTION = 128
_CANDIDATES = 64  # the images that choose_image looks at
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
    """
    classifier, image = as_pytree(classifier), jnp.asarray(image)
    plane = _plane(key, classifier, image, int(label), epsilon, attack)
    window = window or _window([plane])
    classes = _classify(classifier, image, plane.axes, jnp.linspace(*window, resolution))
    deepfool, second = np.asarray(plane.vectors)
    return CrossSection(
        np.asarray(classes),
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
    """A window that shows both vectors for each classifier, such as those before and after."""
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


def choose_image(classifiers: Iterable[Classifier], pixels: np.ndarray, labels: np.ndarray) -> int:
    """The index of the first uint8 image that as many as possible of the classifiers get right."""
    images, truth = (jnp.asarray(array[:_CANDIDATES]) for array in (pixels, labels))
    judge = jax.jit(lambda classifier: is_correct(classifier(to_unit_range(images)), truth))
    return int(np.argmax(np.sum([judge(as_pytree(each)) for each in classifiers], axis=0)))


def _window(planes: Iterable[_Plane]) -> Window:
    # A search that failed may have wandered anywhere, and would shrink all else to a dot.
    tips = np.concatenate([plane.vectors[0 if plane.converged else 1 :] for plane in planes])
    # Lengths rather than coordinates: the vectors turn between the models that were given.
    reach = float(np.max(np.hypot(*tips.T))) or 1.0
    return Window(min(float(tips.min()), 0.0) - 0.5 * reach, 1.3 * reach)


@functools.partial(jax.jit, static_argnames="attack")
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


@jax.jit
def _classify(classifier: Classifier, image: Array, axes: Array, coordinates: Array) -> Array:
    """A row of the grid at a time, which bounds the memory."""
    row = image + coordinates.reshape(-1, *[1] * image.ndim) * axes[0]
    return jax.lax.map(lambda y: jnp.argmax(classifier(row + y * axes[1]), axis=1), coordinates)
