"""Exact repairs. Each keeps the adapter's update up to float rounding, or is refused."""
