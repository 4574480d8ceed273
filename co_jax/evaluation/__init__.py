"""Robust accuracy. `suite.evaluate` is the entry point, and `results` holds what it returns."""
