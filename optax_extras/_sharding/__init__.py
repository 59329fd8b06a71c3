"""Where a leaf lives, and which devices split it."""
