"""Inference engines. Each has a model of its behaviour, a `Launcher` and a `Client`, which `registry` finds."""
