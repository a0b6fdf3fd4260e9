"""Adapters and base models as plain data, and the code that reads them. Nothing here judges or prints."""
