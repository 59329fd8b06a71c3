"""All that exists only because a stage is not ours."""
