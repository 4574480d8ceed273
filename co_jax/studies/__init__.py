"""Grids of runs: what they are, training and evaluating them, and their tables and figures."""

from co_jax.studies.study import Case, Study

__all__ = ["Case", "Study"]
