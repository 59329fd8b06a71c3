"""Arithmetic on one array: dtypes, averages, roots, bases and rounding."""
