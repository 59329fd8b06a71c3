"""Checks and timings on whichever device JAX finds: `python -m benchmarks.report`."""
