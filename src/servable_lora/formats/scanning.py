"""Hashing a weights file and scanning its values, in one pass and in bounded memory."""

import hashlib
import struct
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np

from servable_lora.formats.erasure import ZeroRuns
from servable_lora.formats.headers import read_header
from servable_lora.formats.small_files import unreadable
from servable_lora.formats.stored import FLOAT_BYTES, StoredTensor, chunks, shrank

BLOCK_BYTES = 1 << 21
_MANY_PARTS = 64  # from here on, one numpy call for each tensor costs more than a copy of the block
SCANNED_BYTES = FLOAT_BYTES | {"F8_E4M3": 1, "F8_E5M2": 1}
_STRUCT_FORMATS = {"F16": "<e", "BF16": "<f", "F32": "<f", "F64": "<d"}

_Part = tuple[str, int, int]
"""A tensor's name, and the range of a block's bytes that belongs to it."""

Progress = Callable[[int, int], None]
"""A callback that gets the number of bytes read so far, and the size of the file."""


class Digest(msgspec.Struct, frozen=True):
    """What identifies a file's content."""

    size: int
    sha256: str


class Tensor(msgspec.Struct, frozen=True, gc=False):
    dtype: str
    shape: tuple[int, ...]
    max_abs: float | None = None
    """The largest magnitude, which is NaN or infinite if any value is. None if the values were not read."""
    is_erased: bool = False
    """Whether it lies in a part of the file that looks as if it had been lost, and is zero bytes."""

    @property
    def empty(self) -> bool:
        return 0 in self.shape


def scan(path: Path, progress: Progress | None = None) -> tuple[dict[str, Tensor], Digest]:
    """Hash the file and find each tensor's largest magnitude. The hash is slower, and has its own thread."""
    entries = read_header(path)
    floats = {name: entry for name, entry in entries.items() if entry.dtype in SCANNED_BYTES}
    largest = dict.fromkeys(floats, 0)
    sha = hashlib.sha256()
    zeros = ZeroRuns()
    hashing: deque[Future[None]] = deque()
    erased: tuple[str, ...] = ()

    try:
        size = path.stat().st_size
        with path.open("rb") as file, ThreadPoolExecutor(1) as hasher:
            for start, end, parts in _blocks(floats, size):
                block = memoryview(file.read(end - start))
                if len(block) < end - start:
                    raise shrank(path)
                hashing.append(hasher.submit(sha.update, block))
                for name, bits in _scan_block(block, parts, floats):
                    largest[name] = max(largest[name], bits)
                zeros.add(block, start)
                if len(hashing) > 4:
                    hashing.popleft().result()
                if progress:
                    progress(end, size)

        if path.suffix == ".safetensors":
            erased = zeros.erased_tensors(path, floats, size)
        for name, entry in floats.items():
            if entry.strides:
                largest[name] = max(_max_abs_bits(chunk, entry.dtype) for chunk in chunks(entry))
    except OSError as error:
        raise unreadable(path, error) from error

    tensors = {}
    for name, entry in entries.items():
        magnitude = _as_float(largest[name], entry.dtype) if name in largest else None
        tensors[name] = Tensor(entry.dtype, entry.shape, magnitude)
    for name in erased:
        tensors[name] = msgspec.structs.replace(tensors[name], is_erased=True)
    return tensors, Digest(size, sha.hexdigest())


def max_abs(blocks: Iterable[bytes | memoryview], dtype: str) -> float:
    bits = max((_max_abs_bits(block, dtype) for block in blocks), default=0)
    return _as_float(bits, dtype)


def digest(path: Path) -> Digest:
    sha = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            sha.update(block)
        return Digest(file.tell(), sha.hexdigest())


def _blocks(entries: dict[str, StoredTensor], size: int) -> Iterator[tuple[int, int, list[_Part]]]:
    """Yield the file's blocks in order, each with the byte ranges of the tensors in it. No value is cut in two."""
    contiguous = []
    for name, entry in entries.items():
        if entry.end > entry.start and not entry.strides:
            contiguous.append((entry.start, name))

    waiting = deque(name for _, name in sorted(contiguous))
    inside: list[str] = []  # several at once where pickled tensors share a storage
    start = 0
    while start < size:
        end = min(start + BLOCK_BYTES, size)
        while waiting and entries[waiting[0]].start < end:
            inside.append(waiting.popleft())

        for name in inside:
            entry = entries[name]
            if entry.end > end:  # the block ends within this tensor, so extend it to a whole value
                end += (entry.start - end) % SCANNED_BYTES[entry.dtype]
                break

        parts = []
        for name in inside:
            entry = entries[name]
            parts.append((name, max(entry.start - start, 0), min(entry.end, end) - start))
        yield start, end, parts

        inside = [name for name in inside if entries[name].end > end]
        start = end


def _scan_block(block: memoryview, parts: list[_Part], entries: dict[str, StoredTensor]) -> Iterator[tuple[str, int]]:
    """Yield each part's name, with the bit pattern of its largest magnitude."""
    alike = defaultdict(list)
    for part in parts:
        name, start, end = part
        dtype = entries[name].dtype
        width = SCANNED_BYTES[dtype]
        if len(parts) < _MANY_PARTS or end - start < width:
            yield name, _max_abs_bits(block[start:end], dtype)
        else:
            alike[width, start % width].append(part)

    for (width, offset), group in alike.items():
        names, *ranges = zip(*group, strict=True)
        bits = np.frombuffer(block, f"<u{width}", (len(block) - offset) // width, offset)
        magnitudes = np.zeros(len(bits) + 1, bits.dtype)  # reduceat takes no index past the last value
        without_sign = (1 << (8 * width - 1)) - 1
        np.bitwise_and(bits, bits.dtype.type(without_sign), out=magnitudes[:-1])
        bounds = (np.array(ranges).T.ravel() - offset) // width
        maxima = np.maximum.reduceat(magnitudes, bounds)[::2]  # the odd results are for the gaps between parts
        yield from zip(names, maxima.tolist(), strict=True)


def _max_abs_bits(chunk: bytes | memoryview, dtype: str) -> int:
    """Return the bit pattern of the largest magnitude.

    Without its sign, a float sorts like an integer, with infinity and NaN last. Read as signed integers, the
    maximum is the largest positive value; read as unsigned, the largest negative one, if there is any.
    """
    width = SCANNED_BYTES[dtype]
    count = len(chunk) // width
    if not count:
        return 0

    signed = int(np.frombuffer(chunk, f"<i{width}", count).max())
    unsigned = int(np.frombuffer(chunk, f"<u{width}", count).max())
    without_sign = (1 << (8 * width - 1)) - 1
    return max(signed, unsigned & without_sign)


def _as_float(bits: int, dtype: str) -> float:
    if SCANNED_BYTES[dtype] == 1:
        import ml_dtypes  # few files need it

        float8 = ml_dtypes.float8_e4m3fn if dtype == "F8_E4M3" else ml_dtypes.float8_e5m2
        return float(np.uint8(bits).view(float8))

    if dtype == "BF16":  # the upper half of a float32
        bits <<= 16
    return float(struct.unpack_from(_STRUCT_FORMATS[dtype], bits.to_bytes(8, "little"))[0])
