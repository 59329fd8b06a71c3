"""Where a leaf lives, which devices split it, its blocks, and dealing layers out."""
