"""Arithmetic that attacks, methods and measurements share."""
