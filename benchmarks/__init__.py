"""Benchmarks and studies. Run each from the repository root: `python -m benchmarks.NAME`."""
