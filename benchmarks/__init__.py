"""Measurements for the docs. Run a module from the repository root: ``python -m benchmarks.tiles``."""
