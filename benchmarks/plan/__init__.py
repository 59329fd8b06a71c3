"""The compiled plan for an H100: `python -m benchmarks.plan`."""
