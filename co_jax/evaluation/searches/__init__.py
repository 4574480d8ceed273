"""The attacks of an evaluation, each as a `Search` that the pool drives. Yours can be one too."""

from co_jax.evaluation.searches.search import Ball, Objective, Position, Search

__all__ = ["Ball", "Objective", "Position", "Search"]
