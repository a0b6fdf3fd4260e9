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

_VALUE = 4
_SECTOR = 512
_BLOCK = 4096
_MOST_ZERO_TENSORS = 2
"""A sound file can end with this many zero tensors: the lora_A and lora_B of a projection added for SGLang."""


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

        first_sector = offset + skipped
        gaps = np.flatnonzero(np.diff(empty) > 1) + 1
        for run in np.split(empty, gaps):
            start = first_sector + _SECTOR * int(run[0])
            end = first_sector + _SECTOR * int(run[-1] + 1)
            if self._runs and self._runs[-1][1] == start:
                self._runs[-1][1] = end
            else:
                self._runs.append([start, end])

    def erased_tensors(self, path: Path, entries: Mapping[str, StoredTensor], size: int) -> tuple[str, ...]:
        """Return the names of the tensors that overlap a lost part of the file."""
        if not (self._runs and entries):
            return ()
        with path.open("rb") as file:
            lost = list(self._lost(file, entries, size))

        erased = []
        for name, entry in entries.items():
            if any(start < entry.end and entry.start < end for start, end in lost):
                erased.append(name)
        return tuple(erased)

    def _lost(self, file: BinaryIO, named: Mapping[str, StoredTensor], size: int) -> Iterator[tuple[int, int]]:
        """Yield the byte range of each run of zeros that looks like lost data."""
        entries = named.values()
        edges = {entry.start for entry in entries} | {entry.end for entry in entries}
        lora_a_ranges = sorted((entry.start, entry.end) for name, entry in named.items() if ".lora_A." in name)

        for start, end in self._runs:
            is_whole_blocks = start % _BLOCK == 0 and end % _BLOCK == 0
            following = bisect.bisect_left(lora_a_ranges, (start, 0))
            covers_lora_a = following < len(lora_a_ranges) and lora_a_ranges[following][1] <= end
            is_near_file_end = size - end < _SECTOR
            if not (is_whole_blocks or covers_lora_a or is_near_file_end):
                continue

            first, last = _exact_range(file, start, end)
            is_exactly_blocks = is_whole_blocks and first == start and last < end + _VALUE
            if last == size:
                if _is_lost_end(first, [entry for entry in entries if entry.end > first]):
                    yield first, size
            elif is_exactly_blocks and end not in edges:
                yield start, end
            elif covers_lora_a and not (_is_at(first, edges) or _is_at(last, edges)):
                yield first, last


def _exact_range(file: BinaryIO, start: int, end: int) -> tuple[int, int]:
    """Return the range of a run of zero sectors, extended by the zero bytes just before and after it."""
    file.seek(max(start - _SECTOR, 0))
    before = file.read(start - file.tell())
    file.seek(end)
    after = file.read(_SECTOR)

    zeros_before = len(before) - len(before.rstrip(b"\0"))
    zeros_after = len(after) - len(after.lstrip(b"\0"))
    return start - zeros_before, end + zeros_after


def _is_at(place: int, edges: set[int]) -> bool:
    """Whether `place` is less than one value away from an edge. A sound value can begin or end with zero bytes."""
    return not edges.isdisjoint(range(place - _VALUE + 1, place + _VALUE))


def _is_lost_end(start: int, entries: list[StoredTensor]) -> bool:
    """Whether the zeros from `start` to the end of the file are lost data. `entries` are the tensors they overlap."""
    if not entries:
        return False
    first = min(entries, key=lambda entry: entry.start)
    if start <= first.start:
        return len(entries) > _MOST_ZERO_TENSORS

    row_length = first.shape[-1] if first.shape else 1
    row_bytes = FLOAT_BYTES.get(first.dtype, 1) * row_length
    cuts_a_row = (start - first.start) % row_bytes != 0 and first.end - start > row_bytes
    return len(entries) > 1 or cuts_a_row or start % _BLOCK == 0
