"""Comparing a merged, quantized or converted model with the trained one, from its files."""
