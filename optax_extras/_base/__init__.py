"""Types, argument checks, errors, and the little that we need of JAX's traces."""
