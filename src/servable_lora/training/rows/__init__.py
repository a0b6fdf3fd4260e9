"""Comparing the rows that the model is trained on with the prompts that a server builds."""
