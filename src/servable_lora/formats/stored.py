"""Tensors as they lie in a file, and their values."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from servable_lora.errors import ReadError

FLOAT_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "F64": 8}
CHUNK_VALUES = 1 << 18

Values = NDArray[np.floating[Any]]


class StoredTensor(msgspec.Struct, frozen=True, gc=False):
    """One tensor's place in a file. The type is named as in safetensors."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int
    strides: tuple[int, ...] | None = None
    """In elements, for a pickled view that is not in row order."""


def chunks(entry: StoredTensor) -> Iterator[bytes]:
    """A float tensor's bytes in row order, `CHUNK_VALUES` values at a time."""
    width = FLOAT_BYTES[entry.dtype]
    if entry.strides:
        stored = np.memmap(entry.path, f"<u{width}", "r", entry.start, (entry.end - entry.start) // width)
        view = np.lib.stride_tricks.as_strided(stored, entry.shape, [width * n for n in entry.strides])
        yield from (view.flat[at : at + CHUNK_VALUES].tobytes() for at in range(0, view.size, CHUNK_VALUES))
        return
    with entry.path.open("rb") as file:
        file.seek(entry.start)
        for offset in range(entry.start, entry.end, CHUNK_VALUES * width):
            size = min(CHUNK_VALUES * width, entry.end - offset)
            if len(chunk := file.read(size)) < size:
                raise shrank(entry.path)
            yield chunk


def as_values(chunk: bytes, dtype: str) -> Values:
    if dtype == "BF16":  # the upper half of a float32
        return np.frombuffer(np.frombuffer(chunk, "<u2").astype("<u4") << 16, "<f4")
    return np.frombuffer(chunk, f"<f{FLOAT_BYTES[dtype]}")


def read_row(entry: StoredTensor, row: int) -> Values | None:
    """One row of a plain float matrix. None if there is no such row."""
    if entry.strides or entry.dtype not in FLOAT_BYTES or len(entry.shape) != 2 or not 0 <= row < entry.shape[0]:
        return None
    size = entry.shape[1] * FLOAT_BYTES[entry.dtype]
    part = StoredTensor(
        entry.path, entry.dtype, entry.shape[1:], entry.start + row * size, entry.start + (row + 1) * size
    )
    return as_values(b"".join(chunks(part)), entry.dtype)


def read_start(entry: StoredTensor, count: int) -> Values | None:
    """The first values of a plain float tensor, and not a byte more: the file may be on a network."""
    if entry.strides or entry.dtype not in FLOAT_BYTES:
        return None
    with entry.path.open("rb", buffering=0) as file:
        file.seek(entry.start)
        if len(raw := file.read(size := min(count * FLOAT_BYTES[entry.dtype], entry.end - entry.start))) < size:
            raise shrank(entry.path)
    return as_values(raw, entry.dtype)


def is_copy(copy: StoredTensor, original: StoredTensor) -> bool:
    """Whether `copy` holds `original`'s values, up to one rounding to a 16-bit type."""
    if copy.shape != original.shape or not {copy.dtype, original.dtype} <= FLOAT_BYTES.keys():
        return False
    for ours, theirs in zip(chunks(copy), chunks(original), strict=True):
        if copy.dtype == original.dtype:
            if ours != theirs:
                return False
        elif not np.allclose(as_values(ours, copy.dtype), as_values(theirs, original.dtype), 2.0**-8, 2.0**-25):
            return False
    return True


def shrank(path: Path) -> ReadError:
    return ReadError(f"{path.name} shrank while it was being read")
