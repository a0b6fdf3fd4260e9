"""Trying an adapter in a real vLLM, and finding out why one fails. vLLM runs only in child processes."""
