"""Benchmarks and studies. Run each from the repository root: `python -m benchmarks.NAME`."""

import os

# On a busy host, OpenBLAS's threads make SOAP's small decompositions many times slower.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
