"""The step, the loop and its monitor; forks and replays."""

from co_jax.progress import Progress
from co_jax.training.loop import train

__all__ = ["Progress", "train"]
