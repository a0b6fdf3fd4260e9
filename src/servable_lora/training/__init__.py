"""The callback, and its hold on a trainer's saves. The only part of the package that imports torch."""
