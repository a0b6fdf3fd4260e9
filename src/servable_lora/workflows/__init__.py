"""`verify`, `fix` and `serve`: what the command line and the Python API both call."""
