"""Where files are kept: local folders and the Hugging Face Hub."""
