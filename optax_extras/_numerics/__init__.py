"""Arithmetic on one array: dtypes, averages and roots."""
