"""Users' own rules: their public form, how one is called, and the optimizer around it."""
