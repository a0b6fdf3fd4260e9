"""All-gathering many small shards in a few large messages."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from servable_lora.training.sharding.ranks import Failures

BUCKET_BYTES = 64 << 20


class _Piece(NamedTuple):
    shard: int
    in_shard: slice
    in_bucket: slice


def all_gather(
    shards: Sequence[torch.Tensor], failures: Failures, *, group: dist.ProcessGroup, device: torch.device, keep: bool
) -> list[torch.Tensor] | None:
    """Join each flat shard with its peers, in rank order, in host memory. A shard has the same size on all ranks.

    The shards are sent as bytes, so they may differ in dtype. They are sent in buckets, so the device needs at most
    `BUCKET_BYTES` of extra memory. Every rank must call this within `together`. A rank that does not `keep` the result
    gets None.
    """
    world_size = dist.get_world_size(group)
    sources = [shard.detach().view(torch.uint8) for shard in shards]
    sizes = [len(source) for source in sources]

    # A bucket holds what is sent, what is received, the backend's own copy of that, and a little to spare.
    max_capacity = max(BUCKET_BYTES // (2 * world_size + 2), 1)
    capacity = min(max_capacity, sum(sizes))
    sent = torch.empty(capacity, dtype=torch.uint8, device=device)
    received = torch.empty(world_size * capacity, dtype=torch.uint8, device=device)
    results = None
    if keep:
        results = [torch.empty(world_size, size, dtype=torch.uint8, device="cpu") for size in sizes]
    buckets = list(_buckets(sizes, capacity))
    failures.agree()

    for pieces in buckets:
        size = pieces[-1].in_bucket.stop
        rows = received[: world_size * size].view(world_size, size)
        with failures:
            for piece in pieces:
                sent[piece.in_bucket] = sources[piece.shard][piece.in_shard]
        dist.all_gather(list(rows), sent[:size], group=group)
        if results is not None:
            with failures:
                rows = rows.cpu()
                for piece in pieces:
                    results[piece.shard][:, piece.in_shard] = rows[:, piece.in_bucket]

    if results is None:
        return None
    return [result.view(-1).view(shard.dtype) for result, shard in zip(results, shards, strict=True)]


def _buckets(sizes: Sequence[int], capacity: int) -> Iterator[list[_Piece]]:
    """Yield the pieces of each bucket in turn. A shard that does not fit continues in the next bucket."""
    pieces: list[_Piece] = []
    used = 0
    for index, size in enumerate(sizes):
        done = 0
        while done < size:
            length = min(size - done, capacity - used)
            pieces.append(_Piece(index, slice(done, done + length), slice(used, used + length)))
            done += length
            used += length
            if used == capacity:
                yield pieces
                pieces = []
                used = 0
    if pieces:
        yield pieces
