"""A weight as rows of float32, however a file stores it."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from servable_lora.errors import ReadError
from servable_lora.formats.small_files import unreadable
from servable_lora.formats.stored import StoredTensor
from servable_lora.repair import arrays
from servable_lora.repair.arrays import Array

_SMALL_FLOATS: dict[str, np.dtype[Any]] = {
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
}


class Matrix(NamedTuple):
    """A tensor whose rows are those of all its dimensions but the last."""

    shape: tuple[int, ...]
    rows: Callable[[int, int], Array]
    """Reads the rows from the first number up to the second."""
    bits: float
    """How many bits the file has for each value."""
    group: int = 0
    """How many values in a row share a scale, if each is rounded to one of evenly spaced steps. Otherwise 0."""
    slack: float = 1.8
    """How many times the error of that rounding its tool may have made."""

    @classmethod
    def of(cls, values: Array, bits: float) -> "Matrix":
        flat = values.reshape(-1, values.shape[-1] if values.shape else 1)
        return cls(values.shape, lambda first, end: as_float32(flat[first:end]), bits)

    @property
    def height(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def width(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def is_quantized(self) -> bool:
        return self.bits < 16

    def whole(self) -> Array:
        return self.rows(0, self.height).reshape(self.shape)


def stored_matrix(entry: StoredTensor) -> Matrix:
    """Return the values as they are stored, with no scale applied."""
    dtype = _dtype_of(entry)
    if entry.strides:
        return Matrix.of(arrays.read(entry), 8 * dtype.itemsize)
    return Matrix(entry.shape, lambda first, end: as_float32(stored_rows(entry, first, end)), 8 * dtype.itemsize)


def stored_rows(entry: StoredTensor, first: int, end: int) -> Array:
    dtype = _dtype_of(entry)
    width = entry.shape[-1] if entry.shape else 1
    row_bytes = width * dtype.itemsize
    if entry.start + end * row_bytes > entry.end:
        raise ReadError(f"a tensor in {entry.path.name} is smaller than its quantization says")
    raw = read_bytes(entry.path, entry.start + first * row_bytes, (end - first) * row_bytes)
    return raw.view(dtype).reshape(end - first, width)


def read_bytes(path: Path, start: int, size: int) -> Array:
    raw = np.empty(size, np.uint8)
    try:
        with path.open("rb") as file:
            file.seek(start)
            if file.readinto(raw.data) < size:
                raise ReadError(f"{path.name} is truncated")
    except OSError as error:
        raise unreadable(path, error) from error
    return raw


def as_float32(values: Array) -> Array:
    if values.dtype in _SMALL_FLOATS.values():  # a table is several times faster than their own conversion
        table = np.arange(256, dtype=np.uint8).view(values.dtype).astype(np.float32)
        return table.take(values.view(np.uint8))
    return values.astype(np.float32, copy=False)


def _dtype_of(entry: StoredTensor) -> np.dtype[Any]:
    if entry.dtype in _SMALL_FLOATS:
        return _SMALL_FLOATS[entry.dtype]
    return arrays.dtype_of(entry)
