"""Fork vLLM's engine and its worker. Spawned, each imports vLLM again, which is most of a start."""

import gc
import multiprocessing

gc.set_threshold(100_000)  # its imports make many objects, and no garbage
_get_context = multiprocessing.get_context
multiprocessing.get_context = lambda method=None: _get_context("fork" if method == "spawn" else method)
