"""Finding the parts of a weights file that a crash or an unfinished download has left as zero bytes.

Such a file has the right size and a sound header. Sound weights have zeros too: an untrained lora_B, rows that pad a
rank, tokens that the data never had. Those begin and end with a tensor or a row. Lost data goes on to the end of the
file, or begins and ends with a block of the disk.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from servable_lora.formats.stored import FLOAT_BYTES, StoredTensor

_SECTOR, _BLOCK = 512, 4096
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
            lost = list(self._lost(file, list(entries.values()), size))
        return tuple(name for name, entry in entries.items() if any(a < entry.end and entry.start < b for a, b in lost))

    def _lost(self, file: BinaryIO, entries: list[StoredTensor], size: int) -> Iterator[tuple[int, int]]:
        edges = {entry.end for entry in entries}
        for start, end in self._runs:
            is_whole_blocks = start % _BLOCK == 0 and end % _BLOCK == 0
            if not is_whole_blocks and size - end >= _SECTOR:
                continue
            file.seek(max(start - _SECTOR, 0))
            before = file.read(start - file.tell())
            file.seek(end)
            after = file.read(_SECTOR)
            first = start - (len(before) - len(before.rstrip(b"\0")))
            if size - end < _SECTOR and not any(after):
                if _is_lost_end(first, [entry for entry in entries if entry.end > first]):
                    yield first, size
            elif is_whole_blocks and first == start and any(after[:4]) and end not in edges:
                yield start, end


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
