"""Where a leaf lives, which devices split it, and its blocks."""
