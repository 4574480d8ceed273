"""Figures, their numbers as CSV, and the report that gathers them."""
