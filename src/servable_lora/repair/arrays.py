"""Tensors as numpy arrays, and writing them."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from servable_lora.errors import ReadError
from servable_lora.formats.scanning import Digest, Tensor, max_abs
from servable_lora.formats.small_files import unreadable
from servable_lora.formats.stored import CHUNK_VALUES, FLOAT_BYTES, StoredTensor, chunks
from servable_lora.storage import atomic

Array = NDArray[Any]

_TYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BOOL": np.dtype(bool),
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"{kind}{bits}": np.dtype(f"<{kind.lower()}{bits // 8}") for kind in "IU" for bits in (8, 16, 32, 64)},
}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}


def dtype_of(entry: StoredTensor) -> np.dtype[Any]:
    if entry.dtype not in _TYPES:
        raise ReadError(f"{entry.path.name} holds a tensor of type {entry.dtype}, which cannot be converted")
    return _TYPES[entry.dtype]


def read(entry: StoredTensor) -> Array:
    dtype = dtype_of(entry)
    try:
        stored = np.fromfile(entry.path, np.uint8, entry.end - entry.start, offset=entry.start)
    except OSError as error:
        raise unreadable(entry.path, error) from error
    if len(stored) < entry.end - entry.start:
        raise ReadError(f"{entry.path.name} is truncated")
    if entry.strides:
        strides = [n * dtype.itemsize for n in entry.strides]
        return np.ndarray(entry.shape, dtype, stored, strides=strides).copy()
    return stored.view(dtype).reshape(entry.shape)


def as_float(array: Array) -> Array:
    return array.astype(np.float64 if array.dtype == np.float64 else np.float32, copy=False)


def same(saved: Array, original: Array) -> bool:
    """Whether `saved` is `original`, cast to its type."""
    return saved.shape == original.shape and saved.tobytes() == original.astype(saved.dtype, copy=False).tobytes()


@dataclass(frozen=True, eq=False)
class LazyArray:
    """A tensor whose values are read or computed each time that they are needed, and are not kept."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    load: Callable[[], Array]
    known_max_abs: float | None = None
    stored: StoredTensor | None = None

    @classmethod
    def of(cls, array: Array) -> "LazyArray":
        return cls(array.dtype, array.shape, lambda: array)

    @classmethod
    def in_file(cls, entry: StoredTensor, known_max_abs: float | None = None) -> "LazyArray":
        return cls(dtype_of(entry), entry.shape, partial(read, entry), known_max_abs, entry)

    @cached_property
    def summary(self) -> Tensor:
        """What the rules know of it."""
        name, largest = _NAMES[self.dtype], self.known_max_abs
        if largest is None and name in FLOAT_BYTES:
            largest = max_abs((block.tobytes() for block in self._blocks()), name)
        return Tensor(name, self.shape, largest)

    def equals(self, original: "LazyArray") -> bool:
        """As `same`, in bounded memory."""
        return self.shape == original.shape and all(map(same, self._blocks(), original._blocks()))

    def _blocks(self) -> Iterator[Array]:
        if self.stored and self.stored.dtype in FLOAT_BYTES:
            return (np.frombuffer(chunk, self.dtype) for chunk in chunks(self.stored))
        flat = self.load().reshape(-1)
        return (flat[start : start + CHUNK_VALUES] for start in range(0, len(flat), CHUNK_VALUES))


def save(path: Path, tensors: Mapping[str, LazyArray]) -> None:
    with atomic.beside(path) as temporary:
        write(temporary, tensors)
        atomic.move(temporary, path)


def write_and_hash(path: Path, tensors: Mapping[str, LazyArray]) -> Digest:
    sha = hashlib.sha256()
    write(path, tensors, sha.update)
    return Digest(path.stat().st_size, sha.hexdigest())


def write(path: Path, tensors: Mapping[str, LazyArray], also: Callable[[memoryview], None] = lambda _: None) -> None:
    """A safetensors file, one tensor at a time. The library's own writer needs them all in memory."""
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))  # so that each is aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        dtype, shape = tensors[name].dtype, tensors[name].shape
        start, end = end, end + dtype.itemsize * math.prod(shape)
        header[name] = {"dtype": _NAMES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    also(lead := memoryview(len(text).to_bytes(8, "little") + text))
    with path.open("wb") as file:
        file.write(lead)
        for name in names:
            array = tensors[name].load()
            assert (array.dtype, array.shape) == (tensors[name].dtype, tensors[name].shape), name
            raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            file.write(raw)
            also(raw)
            del array, raw
        file.flush()
        with atomic.unless_unsupported():
            os.fsync(file.fileno())
