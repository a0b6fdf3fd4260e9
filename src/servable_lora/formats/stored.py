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
    """The strides of a pickled view that is not in row order, counted in elements. None for any other tensor."""


def chunks(entry: StoredTensor) -> Iterator[bytes]:
    """Yield a float tensor's bytes in row order, `CHUNK_VALUES` values at a time."""
    width = FLOAT_BYTES[entry.dtype]
    if entry.strides:
        stored = np.memmap(entry.path, f"<u{width}", "r", entry.start, (entry.end - entry.start) // width)
        byte_strides = [width * stride for stride in entry.strides]
        view = np.lib.stride_tricks.as_strided(stored, entry.shape, byte_strides)
        for index in range(0, view.size, CHUNK_VALUES):
            yield view.flat[index : index + CHUNK_VALUES].tobytes()
        return

    with entry.path.open("rb") as file:
        file.seek(entry.start)
        for offset in range(entry.start, entry.end, CHUNK_VALUES * width):
            size = min(CHUNK_VALUES * width, entry.end - offset)
            chunk = file.read(size)
            if len(chunk) < size:
                raise shrank(entry.path)
            yield chunk


def as_values(chunk: bytes, dtype: str) -> Values:
    if dtype == "BF16":  # the upper half of a float32
        return np.frombuffer(np.frombuffer(chunk, "<u2").astype("<u4") << 16, "<f4")
    return np.frombuffer(chunk, f"<f{FLOAT_BYTES[dtype]}")


def read_row(entry: StoredTensor, row: int) -> Values | None:
    """Return one row of a float matrix that is stored in row order, or None if there is no such row."""
    if entry.strides or entry.dtype not in FLOAT_BYTES:
        return None
    if len(entry.shape) != 2 or not 0 <= row < entry.shape[0]:
        return None

    size = entry.shape[1] * FLOAT_BYTES[entry.dtype]
    start = entry.start + row * size
    part = StoredTensor(entry.path, entry.dtype, entry.shape[1:], start, start + size)
    return as_values(b"".join(chunks(part)), entry.dtype)


def first_rows(entry: StoredTensor, rows: int) -> StoredTensor:
    """Return the place of a matrix's first rows. A tensor that cannot be cut like that is returned as it is."""
    if entry.strides or len(entry.shape) != 2 or rows >= entry.shape[0]:
        return entry
    row_bytes = (entry.end - entry.start) // entry.shape[0]
    return StoredTensor(entry.path, entry.dtype, (rows, entry.shape[1]), entry.start, entry.start + rows * row_bytes)


def read_start(entry: StoredTensor, count: int) -> Values | None:
    """Return the first values of a float tensor that is stored in row order, or None for any other tensor.

    It reads no more bytes than it needs, because the file may be on a network.
    """
    if entry.strides or entry.dtype not in FLOAT_BYTES:
        return None

    size = min(count * FLOAT_BYTES[entry.dtype], entry.end - entry.start)
    with entry.path.open("rb", buffering=0) as file:
        file.seek(entry.start)
        raw = file.read(size)
    if len(raw) < size:
        raise shrank(entry.path)
    return as_values(raw, entry.dtype)


def is_copy(copy: StoredTensor, original: StoredTensor) -> bool:
    """Whether `copy` holds `original`'s values, up to one rounding to a 16-bit type."""
    are_floats = copy.dtype in FLOAT_BYTES and original.dtype in FLOAT_BYTES
    if copy.shape != original.shape or not are_floats:
        return False

    for copy_chunk, original_chunk in zip(chunks(copy), chunks(original), strict=True):
        if copy.dtype == original.dtype:
            is_same = copy_chunk == original_chunk
        else:
            copy_values = as_values(copy_chunk, copy.dtype)
            original_values = as_values(original_chunk, original.dtype)
            is_same = np.allclose(copy_values, original_values, rtol=2.0**-8, atol=2.0**-25)
        if not is_same:
            return False
    return True


def shrank(path: Path) -> ReadError:
    return ReadError(f"{path.name} shrank while it was being read")
