"""Types, argument checks and errors."""
