"""Programs for other interpreters, which need not have this package. None of them imports from it."""
