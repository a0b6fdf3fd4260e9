"""Clients for the servers that are only compared with, and never started or deployed to."""
