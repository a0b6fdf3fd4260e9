"""The callback. It is the only part of the package that imports torch into the user's process."""
