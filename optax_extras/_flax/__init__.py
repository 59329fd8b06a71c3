"""What `optax_extras.flax` exports."""
