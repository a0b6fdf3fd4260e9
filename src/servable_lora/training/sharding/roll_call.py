"""Finding out whether every rank has made a call, without a collective call.

Users call `save_pretrained` on rank 0 alone as often as on all ranks, and only all of them together can gather. So each
rank signs in at the process group's key-value store. The first decision that is written there holds for all of them.
"""

import itertools
import time
from collections import Counter

import torch.distributed as dist

SECONDS_FOR_THE_OTHERS = 60.0
"""For how long rank 0 waits. The others wait longer for it, since it often has work of its own."""
_EVERYONE, _NOT_EVERYONE = "everyone", "not everyone"
_runs = itertools.count()


class RollCall:
    """Every rank must create its own at the same point."""

    def __init__(self) -> None:
        self._run = next(_runs)
        self._calls: Counter[int] = Counter()

    def everyone_is_here(self, step: int, seconds: float) -> bool:
        """The same answer on every rank that asks. The nth call of a rank in this step meets the others' nth."""
        store, key = dist.distributed_c10d._get_default_store(), self._next_key(step)
        if store.add(f"{key}/ranks", 1) == dist.get_world_size():
            store.compare_set(key, "", _EVERYONE)

        if dist.get_rank() == 0:
            seconds = min(seconds, SECONDS_FOR_THE_OTHERS)
        deadline = time.monotonic() + seconds
        while not store.check([key]) and time.monotonic() < deadline:
            time.sleep(0.02)
        return bool(store.compare_set(key, "", _NOT_EVERYONE).decode() == _EVERYONE)

    def call_off(self, step: int) -> None:
        """In place of `everyone_is_here`, for a rank that does not need the others. They then do not wait for it."""
        dist.distributed_c10d._get_default_store().compare_set(self._next_key(step), "", _NOT_EVERYONE)

    def _next_key(self, step: int) -> str:
        self._calls[step] += 1
        return f"servable-lora/{self._run}/{step}/{self._calls[step]}"
