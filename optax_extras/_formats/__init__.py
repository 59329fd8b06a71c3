"""Wrappers that store the moments or the weights in another precision."""
