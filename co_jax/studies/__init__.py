"""Grids of runs: what they are, training and evaluating them, and their tables and figures."""
