"""Where files are kept: local folders, object storage and the Hugging Face Hub."""
