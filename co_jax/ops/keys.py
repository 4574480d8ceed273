"""Every random draw derives from (seed, step, purpose), so any step can be repeated alone."""

import zlib

import jax

from co_jax.types import Array


def derive(key: Array, purpose: str) -> Array:
    """An independent key for each purpose, whatever other purposes exist."""
    return jax.random.fold_in(key, zlib.crc32(purpose.encode()))


def key_for(seed: Array, step: Array | int, purpose: str) -> Array:
    return jax.random.fold_in(derive(jax.random.key(seed), purpose), step)
