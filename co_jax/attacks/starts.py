"""Where an attack begins."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp

from co_jax._core.images import keep_in_range
from co_jax.types import Array, Scalar


@dataclass(frozen=True)
class Start:
    """Noise per pixel: `uniform` on [-r, r], or `corner`, ±r, where r is `radius` times ε."""

    shape: Literal["uniform", "corner"] = "uniform"
    radius: float = 1.0
    clip: bool = True  # keep the noisy image in [0, 1]

    def __call__(self, key: Array, images: Array, epsilon: Scalar) -> Array:
        if self.radius == 0:
            return jnp.zeros_like(images)
        if self.shape == "uniform":
            unit = jax.random.uniform(key, images.shape, images.dtype, -1, 1)
        else:
            unit = jax.random.rademacher(key, images.shape, images.dtype)
        noise = self.radius * epsilon * unit
        return keep_in_range(noise, images) if self.clip else noise


NO_NOISE = Start(radius=0.0)
UNIFORM = Start("uniform")
CORNER = Start("corner")
