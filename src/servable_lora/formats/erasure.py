"""Finding the parts of a weights file that a crash or an unfinished download has left as zero bytes.

Such a file has the right size and a sound header. Sound weights have zeros too: an untrained lora_B, rows that pad a
rank, tokens that the data never had. Those begin and end with a tensor or a row. Lost data goes on to the end of the
file, or begins and ends with a block of the disk, or reaches from within one tensor over a lora_A into another.
"""

import bisect
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from servable_lora.formats.stored import FLOAT_BYTES, StoredTensor

_VALUE, _SECTOR, _BLOCK = 4, 512, 4096
_MOST_ZERO_TENSORS = 2
"""At the end of a sound file: the lora_A and lora_B of a projection that was added for SGLang."""


class ZeroRuns:
    """Collects the runs of sectors that hold only zeros, as a file is read from its start."""

    def __init__(self) -> None:
        self._runs: list[list[int]] = []

    def add(self, content: memoryview, offset: int) -> None:
        skipped = -offset % _SECTOR
        count = (len(content) - skipped) // _SECTOR
        if count <= 0:
            return
        sectors = np.frombuffer(content, "<u8", count * _SECTOR // 8, skipped).reshape(count, -1)
        suspects = np.flatnonzero(sectors[:, 0] == 0)
        empty = suspects[~sectors[suspects].any(axis=1)]
        if not len(empty):
            return
        for run in np.split(empty, np.flatnonzero(np.diff(empty) > 1) + 1):
            start, end = (offset + skipped + _SECTOR * int(number) for number in (run[0], run[-1] + 1))
            if self._runs and self._runs[-1][1] == start:
                self._runs[-1][1] = end
            else:
                self._runs.append([start, end])

    def erased_tensors(self, path: Path, entries: Mapping[str, StoredTensor], size: int) -> tuple[str, ...]:
        if not (self._runs and entries):
            return ()
        with path.open("rb") as file:
            lost = list(self._lost(file, entries, size))
        return tuple(name for name, entry in entries.items() if any(a < entry.end and entry.start < b for a, b in lost))

    def _lost(self, file: BinaryIO, named: Mapping[str, StoredTensor], size: int) -> Iterator[tuple[int, int]]:
        entries = named.values()
        edges = {place for entry in entries for place in (entry.start, entry.end)}
        first_factors = sorted((entry.start, entry.end) for name, entry in named.items() if ".lora_A." in name)
        for start, end in self._runs:
            is_whole_blocks = start % _BLOCK == 0 and end % _BLOCK == 0
            following = bisect.bisect_left(first_factors, (start, 0))
            covers_lora_a = following < len(first_factors) and first_factors[following][1] <= end
            if not (is_whole_blocks or covers_lora_a) and size - end >= _SECTOR:
                continue
            file.seek(max(start - _SECTOR, 0))
            before = file.read(start - file.tell())
            file.seek(end)
            after = file.read(_SECTOR)
            first = start - (len(before) - len(before.rstrip(b"\0")))
            last = end + (len(after) - len(after.lstrip(b"\0")))
            if last == size:
                if _is_lost_end(first, [entry for entry in entries if entry.end > first]):
                    yield first, size
            elif is_whole_blocks and first == start and last < end + _VALUE and end not in edges:
                yield start, end
            elif covers_lora_a and not (_is_at(first, edges) or _is_at(last, edges)):
                yield first, last


def _is_at(place: int, edges: set[int]) -> bool:
    """A sound value can begin or end with zero bytes."""
    return not edges.isdisjoint(range(place - _VALUE + 1, place + _VALUE))


def _is_lost_end(start: int, entries: list[StoredTensor]) -> bool:
    """For zeros from `start` to the end of the file, and the tensors that they reach into."""
    if not entries:
        return False
    first = min(entries, key=lambda entry: entry.start)
    if start <= first.start:
        return len(entries) > _MOST_ZERO_TENSORS
    row = FLOAT_BYTES.get(first.dtype, 1) * (first.shape[-1] if first.shape else 1)
    cuts_a_row = (start - first.start) % row != 0 and first.end - start > row
    return len(entries) > 1 or cuts_a_row or start % _BLOCK == 0
