"""Fork vLLM's engine and its worker. Spawned, each imports vLLM again, which is most of a start."""

import multiprocessing

_get_context = multiprocessing.get_context
multiprocessing.get_context = lambda method=None: _get_context("fork" if method == "spawn" else method)
