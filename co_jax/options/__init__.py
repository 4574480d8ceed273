"""What defines a run: its `Config`, the presets, and the user's own code."""

from co_jax.options.config import Config
from co_jax.options.resolve import make_config

__all__ = ["Config", "make_config"]
