"""Programs that run in vLLM's interpreter. They import nothing from this package."""
