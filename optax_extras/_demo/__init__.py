"""The command line: trains a small Flax model with each optimizer."""
