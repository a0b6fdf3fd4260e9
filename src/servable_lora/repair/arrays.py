"""Read tensors as numpy arrays, and write them as safetensors files."""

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
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
    "F64": np.dtype("<f8"),
    "I8": np.dtype("<i1"),
    "I16": np.dtype("<i2"),
    "I32": np.dtype("<i4"),
    "I64": np.dtype("<i8"),
    "U8": np.dtype("<u1"),
    "U16": np.dtype("<u2"),
    "U32": np.dtype("<u4"),
    "U64": np.dtype("<u8"),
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
        strides = [stride * dtype.itemsize for stride in entry.strides]
        return np.ndarray(entry.shape, dtype, stored, strides=strides).copy()
    return stored.view(dtype).reshape(entry.shape)


def as_float(array: Array) -> Array:
    return array.astype(np.float64 if array.dtype == np.float64 else np.float32, copy=False)


def same(saved: Array, original: Array) -> bool:
    """Whether `saved` equals `original` after `original` is cast to the type of `saved`."""
    if saved.shape != original.shape:
        return False
    return saved.tobytes() == original.astype(saved.dtype, copy=False).tobytes()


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
        """Return what the rules know of this tensor: its type, shape and largest magnitude."""
        name = _NAMES[self.dtype]
        largest = self.known_max_abs
        if largest is None and name in FLOAT_BYTES:
            largest = max_abs((block.tobytes() for block in self._blocks()), name)
        return Tensor(name, self.shape, largest)

    def equals(self, original: "LazyArray") -> bool:
        """Compare the tensors as `same` does, but block by block, so that memory use is bounded."""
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
    """Write a safetensors file one tensor at a time, and pass all of its bytes to `also`.

    The library's own writer needs all of the tensors in memory.
    """
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))  # so that each is aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name in names:
        tensor = tensors[name]
        end = start + tensor.dtype.itemsize * math.prod(tensor.shape)
        header[name] = {"dtype": _NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
        start = end

    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    lead = memoryview(len(text).to_bytes(8, "little") + text)
    also(lead)

    with path.open("wb") as file:
        file.write(lead)
        for name in names:
            array = tensors[name].load()
            assert array.dtype == tensors[name].dtype, name
            assert array.shape == tensors[name].shape, name
            raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            file.write(raw)
            also(raw)
            del array, raw
        file.flush()
        with atomic.unless_unsupported():
            os.fsync(file.fileno())
