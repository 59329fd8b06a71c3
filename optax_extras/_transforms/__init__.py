"""The stages that optimizers are chained from, one algorithm a file."""
