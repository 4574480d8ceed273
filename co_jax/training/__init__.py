"""The step, the loop and its monitor; forks and replays."""

from co_jax.training.loop import train
from co_jax.training.progress import Progress

__all__ = ["Progress", "train"]
