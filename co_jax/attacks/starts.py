"""Where an attack begins."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import jax.numpy as jnp

from co_jax.norms import ALL_NORMS, NORMS, NormName, norm_field
from co_jax.ops.images import keep_in_range
from co_jax.types import Array, Scalar


@dataclass(frozen=True)
class Start:
    """Noise per pixel: `uniform` on [-r, r], or `corner`, ±r, where r is `radius` times ε.

    In L2 it has a random direction, and a length that is uniform up to r, or for `corner` is r.
    """

    shape: Literal["uniform", "corner"] = "uniform"
    radius: float = 1.0
    clip: bool = True  # keep the noisy image in [0, 1]
    threat_norm: NormName = norm_field()

    norms = ALL_NORMS

    def __call__(self, key: Array, images: Array, epsilon: Scalar) -> Array:
        if self.radius == 0:
            return jnp.zeros_like(images)
        norm = NORMS[self.threat_norm]
        unit = (norm.uniform if self.shape == "uniform" else norm.extreme)(key, images)
        noise = self.radius * epsilon * unit
        return keep_in_range(noise, images) if self.clip else noise


def share_norm_with_start(attack: Any) -> None:
    """For a frozen attack's `__post_init__`, so that no attack is in two norms at once."""
    if isinstance(attack.start, Start) and attack.start.threat_norm != attack.threat_norm:
        object.__setattr__(attack, "start", replace(attack.start, threat_norm=attack.threat_norm))


NO_NOISE = Start(radius=0.0)
UNIFORM = Start("uniform")
CORNER = Start("corner")
