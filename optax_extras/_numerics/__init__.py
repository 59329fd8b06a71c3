"""Arithmetic on one array: dtypes, averages, roots, codes and rounding."""
