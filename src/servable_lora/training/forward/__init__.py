"""Comparing the live model's forward pass with that of a model built from its files."""
