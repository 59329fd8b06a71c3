"""Argument checks, per-leaf options, norms and moments. Knows no optimizer."""
