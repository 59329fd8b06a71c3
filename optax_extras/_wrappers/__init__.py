"""Wrappers for any gradient transformation, one a file."""
