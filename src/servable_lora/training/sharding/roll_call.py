"""Finding out whether every rank has made a call, without a collective call.

Users call `save_pretrained` on rank 0 alone as often as on all ranks, and only all of them together can gather. So each
rank signs in at the process group's key-value store. The first decision that is written there holds for all of them.
"""

import itertools
import time
from collections import Counter

import torch.distributed as dist

SECONDS_FOR_THE_OTHERS = 60.0
"""How long rank 0 waits for the other ranks. They wait longer for rank 0, since it often has work of its own."""
_EVERYONE = "everyone"
_NOT_EVERYONE = "not everyone"
_runs = itertools.count()


class RollCall:
    """Every rank must create its own `RollCall` at the same point of the program."""

    def __init__(self) -> None:
        self._run = next(_runs)
        self._calls: Counter[int] = Counter()

    def everyone_is_here(self, step: int, seconds: float) -> bool:
        """Whether every rank makes this call in time. All ranks that ask get the same answer.

        A rank's nth call in this step is matched with the nth call of each other rank.
        """
        store = dist.distributed_c10d._get_default_store()
        key = self._next_key(step)
        ranks_here = store.add(f"{key}/ranks", 1)
        if ranks_here == dist.get_world_size():
            store.compare_set(key, "", _EVERYONE)

        if dist.get_rank() == 0:
            seconds = min(seconds, SECONDS_FOR_THE_OTHERS)
        deadline = time.monotonic() + seconds
        while not store.check([key]) and time.monotonic() < deadline:
            time.sleep(0.02)

        decision: str = store.compare_set(key, "", _NOT_EVERYONE).decode()
        return decision == _EVERYONE

    def call_off(self, step: int) -> None:
        """Tell the other ranks not to wait. A rank that does not need them calls this instead of `everyone_is_here`."""
        store = dist.distributed_c10d._get_default_store()
        store.compare_set(self._next_key(step), "", _NOT_EVERYONE)

    def _next_key(self, step: int) -> str:
        self._calls[step] += 1
        return f"servable-lora/{self._run}/{step}/{self._calls[step]}"
