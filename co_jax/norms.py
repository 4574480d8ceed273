"""All that differs by threat model. A new norm is a class here, named in `NORMS` and `NormName`.

Each function takes a batch, and treats every image by itself. An attack that needs more of a norm
than this, as Square and FAB do, says which norms it has a form in, and is refused in any other.
"""

import dataclasses
import math
from typing import Any, Literal, Protocol, TypeAlias

import jax
import jax.numpy as jnp

from co_jax.ops.images import direction, largest, length, per_image, rows
from co_jax.types import Array, Scalar

NormName: TypeAlias = Literal["linf", "l2"]
ROUNDING = 2.0**-23  # of adding a perturbation to a pixel


class Norm(Protocol):
    title: str
    deepfool_nudge: float  # added to the length of DeepFool's steps

    def size(self, delta: Array) -> Array: ...

    def holds(self, delta: Array, epsilon: Scalar) -> Array:
        """Whether each is in the ball."""

    def steepest(self, gradient: Array) -> Array:
        """The step of size 1 along which a linear function rises most."""

    def project(self, delta: Array, epsilon: Scalar) -> Array: ...

    def clip(self, points: Array, centres: Array, epsilon: Scalar) -> Array:
        """As `project`, for points. Rounding does not take them out of the ball."""

    def uniform(self, key: Array, like: Array) -> Array:
        """Noise within the unit ball."""

    def extreme(self, key: Array, like: Array) -> Array:
        """Noise at the unit ball's extreme points."""

    def by_volume(self, key: Array, like: Array) -> Array:
        """Noise that fills the unit ball evenly, as an evaluation's starts do."""

    def diameter(self, pixels: int) -> float:
        """Of the set of all images."""


class LInfinity:
    title = "L∞"
    deepfool_nudge = 1e-9

    def size(self, delta: Array) -> Array:
        return largest(delta)

    def holds(self, delta: Array, epsilon: Scalar) -> Array:
        return jnp.all(jnp.abs(rows(delta)) <= epsilon, axis=1)

    def steepest(self, gradient: Array) -> Array:
        return jnp.sign(gradient)

    def project(self, delta: Array, epsilon: Scalar) -> Array:
        return jnp.clip(delta, -epsilon, epsilon)

    def clip(self, points: Array, centres: Array, epsilon: Scalar) -> Array:
        return jnp.clip(points, centres - epsilon, centres + epsilon)

    def uniform(self, key: Array, like: Array) -> Array:
        return jax.random.uniform(key, like.shape, like.dtype, -1, 1)

    def extreme(self, key: Array, like: Array) -> Array:
        return jax.random.rademacher(key, like.shape, like.dtype)

    def by_volume(self, key: Array, like: Array) -> Array:
        return self.uniform(key, like)

    def diameter(self, pixels: int) -> float:
        return 1.0


class Euclidean:
    title = "L2"
    deepfool_nudge = 1e-4

    def size(self, delta: Array) -> Array:
        return length(delta)

    def holds(self, delta: Array, epsilon: Scalar) -> Array:
        return length(delta) <= epsilon

    def steepest(self, gradient: Array) -> Array:
        return direction(gradient)

    def project(self, delta: Array, epsilon: Scalar) -> Array:
        return delta * per_image(jnp.minimum(epsilon / jnp.maximum(length(delta), 1e-30), 1), delta)

    def clip(self, points: Array, centres: Array, epsilon: Scalar) -> Array:
        # A uniform image's pixels can all round the same way.
        slack = 16 * ROUNDING * epsilon + ROUNDING / 2 * math.sqrt(points[0].size)
        return centres + self.project(points - centres, jnp.maximum(epsilon - slack, 0))

    def uniform(self, key: Array, like: Array) -> Array:
        """Uniform in direction and in length, as is usual: by volume, all would be at the rim."""
        way, far = jax.random.split(key)
        lengths = jax.random.uniform(far, like.shape[:1], like.dtype)
        return per_image(lengths, like) * self.extreme(way, like)

    def extreme(self, key: Array, like: Array) -> Array:
        return direction(jax.random.normal(key, like.shape, like.dtype))

    def by_volume(self, key: Array, like: Array) -> Array:
        return self.extreme(key, like)  # nearly all the volume is at the rim

    def diameter(self, pixels: int) -> float:
        return math.sqrt(pixels)


NORMS: dict[str, Norm] = {"linf": LInfinity(), "l2": Euclidean()}
ALL_NORMS = tuple(NORMS)  # the `norms` of an attack or method that needs no more than a `Norm`


def norm_field() -> Any:
    """A part's `threat_norm`. It is no setting of its own: a run gives all its parts the run's."""
    return dataclasses.field(default="linf", kw_only=True, repr=False, metadata={"setting": False})
