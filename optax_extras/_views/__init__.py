"""What users can see of an optimizer: `diagnostics` for its state, and `describe` for its plan."""
