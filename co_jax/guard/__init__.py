"""Training that does not collapse: the rule, its audits, and what a run logs of them."""

from co_jax.guard.rule import Guard

__all__ = ["Guard"]
