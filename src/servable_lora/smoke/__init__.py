"""Trying an adapter in a real engine, and finding out why one fails. The engine runs only in child processes."""
