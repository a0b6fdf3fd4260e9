"""Agreement between ranks. Call these only where every rank of the stock trainer passes."""

from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")


def from_every_rank(value: T) -> list[T]:
    """Every rank's `value`, in rank order, on every rank."""
    if not (dist.is_available() and dist.is_initialized()):
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
