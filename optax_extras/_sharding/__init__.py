"""Where a leaf lives, which devices split it, noise that does not depend on that, and dealing layers out."""
