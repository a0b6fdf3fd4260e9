"""Adapters, base models, manifests and reports as plain data, and the code that reads them."""
