"""The front door: `co_jax.train`, `co_jax.evaluate` and `co_jax.sweep`."""
