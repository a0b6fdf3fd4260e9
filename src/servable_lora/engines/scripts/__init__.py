"""What the scripts of both engines use. It runs in their interpreters."""
