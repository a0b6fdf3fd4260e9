"""Code that the scripts of both engines share. It runs in the engines' interpreters."""
