"""Training frameworks that create the trainer themselves."""
