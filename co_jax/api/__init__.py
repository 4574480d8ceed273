"""The front door: the calls of `co_jax`, each of which a command makes once."""
