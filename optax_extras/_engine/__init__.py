"""Runs what the algorithms state: trees, storage, skips, devices and composition."""
