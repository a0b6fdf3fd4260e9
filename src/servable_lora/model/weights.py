"""Reading safetensors files without torch, in bounded memory."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from servable_lora.errors import ReadError

CHUNK_VALUES = 1 << 18  # small enough to stay in the processor's cache between the hash and the scan
FLOAT_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "F64": 8}
LFS_POINTER = b"version https://git-lfs"


class Digest(msgspec.Struct, frozen=True):
    """What identifies a file's content."""

    size: int
    sha256: str


class Tensor(msgspec.Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    peak: float | None = None
    """The largest magnitude, which is NaN or infinite if any value is. None if the values were not read."""

    @property
    def empty(self) -> bool:
        return 0 in self.shape


class Entry(msgspec.Struct, frozen=True):
    """One tensor's place in a file."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


def read_header(path: Path) -> dict[str, Entry]:
    """The file's tensors, in the order of their data."""
    try:
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise ReadError(f"{path.name} is a Git LFS pointer, not the file itself (run `git lfs pull`)")
            with safe_open(path, framework="numpy"):  # the check that vLLM makes: a sound header that covers the file
                pass
            file.seek(0)
            header = msgspec.json.decode(file.read(int.from_bytes(file.read(8), "little")))
            data = file.tell()
    except OSError as error:
        raise unreadable(path, error) from error
    except (SafetensorError, msgspec.DecodeError) as error:
        raise ReadError(f"{path.name} is cut short or is not a safetensors file ({error})") from error
    header.pop("__metadata__", None)
    return {
        name: Entry(path, e["dtype"], tuple(e["shape"]), data + e["data_offsets"][0], data + e["data_offsets"][1])
        for name, e in sorted(header.items(), key=lambda item: item[1]["data_offsets"])
    }


def scan(path: Path) -> tuple[dict[str, Tensor], Digest]:
    """Hash the file and find each tensor's peak, in one pass."""
    entries = read_header(path)
    tensors = {}
    try:
        with path.open("rb") as file:
            sha = hashlib.sha256(file.read(next((entry.start for entry in entries.values()), -1)))
            for name, entry in entries.items():
                is_float = entry.dtype in FLOAT_BYTES
                peak_bits = 0
                for chunk in _chunks(file, entry):
                    sha.update(chunk)
                    if is_float:
                        peak_bits = max(peak_bits, _peak_bits(chunk, FLOAT_BYTES[entry.dtype]))
                peak = float(_values(peak_bits.to_bytes(8, "little"), entry.dtype)[0]) if is_float else None
                tensors[name] = Tensor(entry.dtype, entry.shape, peak)
            return tensors, Digest(file.tell(), sha.hexdigest())
    except OSError as error:
        raise unreadable(path, error) from error


def digest(path: Path) -> Digest:
    sha = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            sha.update(chunk)
        return Digest(file.tell(), sha.hexdigest())


def is_copy(copy: Entry, original: Entry) -> bool:
    """Whether `copy` holds `original`'s values, up to one rounding to a 16-bit type."""
    if copy.shape != original.shape or not {copy.dtype, original.dtype} <= FLOAT_BYTES.keys():
        return False
    with copy.path.open("rb") as ours, original.path.open("rb") as theirs:
        for a, b in zip(_chunks(ours, copy), _chunks(theirs, original), strict=True):
            if a == b:
                continue
            got, want = _values(a, copy.dtype), _values(b, original.dtype)
            if copy.dtype == original.dtype or not np.allclose(got, want, rtol=2.0**-8, atol=2.0**-25):
                return False
    return True


def unreadable(path: Path, error: OSError) -> ReadError:
    return ReadError(f"{path.name} cannot be read ({error.strerror or type(error).__name__})")


def _chunks(file: BinaryIO, entry: Entry) -> Iterator[bytes]:
    step = CHUNK_VALUES * FLOAT_BYTES.get(entry.dtype, 1)
    file.seek(entry.start)
    for offset in range(entry.start, entry.end, step):
        size = min(step, entry.end - offset)
        if len(chunk := file.read(size)) < size:
            raise ReadError(f"{entry.path.name} shrank while it was being read")
        yield chunk


def _peak_bits(chunk: bytes, width: int) -> int:
    """The bit pattern of the largest magnitude.

    Without its sign, a float sorts like an integer, with infinity and NaN last. Read as signed integers, the
    maximum is the largest positive value; read as unsigned, the largest negative one, if there is any.
    """
    no_sign = (1 << (8 * width - 1)) - 1
    return max(int(np.frombuffer(chunk, f"<i{width}").max()), int(np.frombuffer(chunk, f"<u{width}").max()) & no_sign)


def _values(chunk: bytes, dtype: str) -> NDArray[np.floating[Any]]:
    if dtype == "BF16":  # the upper half of a float32
        return np.frombuffer(np.frombuffer(chunk, "<u2").astype("<u4") << 16, "<f4")
    return np.frombuffer(chunk, f"<f{FLOAT_BYTES[dtype]}")
