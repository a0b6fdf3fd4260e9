"""Tensors as numpy arrays, and writing them."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from servable_lora import atomic
from servable_lora.errors import ReadError
from servable_lora.model.entries import FLOAT_BYTES, Entry
from servable_lora.model.weights import Digest, Tensor

Array = NDArray[Any]

_TYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BOOL": np.dtype(bool),
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"{kind}{bits}": np.dtype(f"<{kind.lower()}{bits // 8}") for kind in "IU" for bits in (8, 16, 32, 64)},
}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}


def dtype_of(entry: Entry) -> np.dtype[Any]:
    if entry.dtype not in _TYPES:
        raise ReadError(f"{entry.path.name} holds a tensor of type {entry.dtype}, which cannot be converted")
    return _TYPES[entry.dtype]


def read(entry: Entry) -> Array:
    dtype = dtype_of(entry)
    stored = np.fromfile(entry.path, np.uint8, entry.end - entry.start, offset=entry.start)
    if len(stored) < entry.end - entry.start:
        raise ReadError(f"{entry.path.name} is cut short")
    if entry.strides:
        strides = [n * dtype.itemsize for n in entry.strides]
        return np.ndarray(entry.shape, dtype, stored, strides=strides).copy()
    return stored.view(dtype).reshape(entry.shape)


def summary(array: Array) -> Tensor:
    """What the rules know of a tensor."""
    name = _NAMES[array.dtype]
    peak = float(np.abs(precise(array)).max(initial=0)) if name in FLOAT_BYTES else None
    return Tensor(name, array.shape, peak)


def precise(array: Array) -> Array:
    return array.astype(np.float64 if array.dtype == np.float64 else np.float32, copy=False)


def same(saved: Array, original: Array) -> bool:
    """Whether `saved` is `original`, cast to its type."""
    return saved.shape == original.shape and saved.tobytes() == original.astype(saved.dtype, copy=False).tobytes()


class Planned(NamedTuple):
    """A tensor whose values are made only when it is written."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    make: Callable[[], Array]

    @classmethod
    def of(cls, array: Array) -> "Planned":
        return cls(array.dtype, array.shape, lambda: array)


def save(path: Path, tensors: Mapping[str, Array]) -> None:
    with atomic.beside(path) as temporary:
        write(temporary, {name: Planned.of(array) for name, array in tensors.items()})
        temporary.replace(path)


def write(path: Path, tensors: Mapping[str, Planned]) -> Digest:
    """A safetensors file, one tensor at a time. The library's own writer needs them all in memory."""
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))  # so that each is aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        dtype, shape, _ = tensors[name]
        start, end = end, end + dtype.itemsize * math.prod(shape)
        header[name] = {"dtype": _NAMES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    sha = hashlib.sha256(lead := len(text).to_bytes(8, "little") + text)
    with path.open("wb") as file:
        file.write(lead)
        for name in names:
            array = tensors[name].make()
            assert (array.dtype, array.shape) == tensors[name][:2], name
            raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
            file.write(raw)
            sha.update(raw)
            del array, raw
        file.flush()
        os.fsync(file.fileno())
        return Digest(file.tell(), sha.hexdigest())
