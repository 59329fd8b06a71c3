"""Optimizers as plain JSON data, and back."""
