"""Where a leaf lives, which devices split it, and scattering layers over them."""
