"""Moments in 8 bits: what a code means, the blocks that share a scale, the slot and the wrapper."""
