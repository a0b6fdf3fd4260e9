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
"""Told how many bytes of a file have been read, and its size."""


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
    sha, zeros = hashlib.sha256(), ZeroRuns()
    hashing: deque[Future[None]] = deque()
    try:
        size = path.stat().st_size
        with path.open("rb") as file, ThreadPoolExecutor(1) as hasher:
            for start, end, parts in _blocks(floats, size):
                if len(block := memoryview(file.read(end - start))) < end - start:
                    raise shrank(path)
                hashing.append(hasher.submit(sha.update, block))
                for name, bits in _scan_block(block, parts, floats):
                    largest[name] = max(largest[name], bits)
                zeros.add(block, start)
                if len(hashing) > 4:
                    hashing.popleft().result()
                if progress:
                    progress(end, size)
        erased = zeros.erased_tensors(path, floats, size) if path.suffix == ".safetensors" else ()
        for name, entry in floats.items():
            if entry.strides:
                largest[name] = max(_max_abs_bits(chunk, entry.dtype) for chunk in chunks(entry))
    except OSError as error:
        raise unreadable(path, error) from error
    tensors = {
        name: Tensor(entry.dtype, entry.shape, _as_float(largest[name], entry.dtype) if name in largest else None)
        for name, entry in entries.items()
    }
    for name in erased:
        tensors[name] = msgspec.structs.replace(tensors[name], is_erased=True)
    return tensors, Digest(size, sha.hexdigest())


def max_abs(blocks: Iterable[bytes | memoryview], dtype: str) -> float:
    return _as_float(max((_max_abs_bits(block, dtype) for block in blocks), default=0), dtype)


def digest(path: Path) -> Digest:
    sha = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            sha.update(block)
        return Digest(file.tell(), sha.hexdigest())


def _blocks(entries: dict[str, StoredTensor], size: int) -> Iterator[tuple[int, int, list[_Part]]]:
    """The file as consecutive blocks, each with the byte ranges of the tensors in it. No value is cut in two."""
    rows = [(entry.start, name) for name, entry in entries.items() if entry.end > entry.start and not entry.strides]
    waiting = deque(name for _, name in sorted(rows))
    inside: list[str] = []  # several at once where pickled tensors share a storage
    start = 0
    while start < size:
        end = min(start + BLOCK_BYTES, size)
        while waiting and entries[waiting[0]].start < end:
            inside.append(waiting.popleft())
        if cut := next((entries[name] for name in inside if entries[name].end > end), None):
            end += (cut.start - end) % SCANNED_BYTES[cut.dtype]
        yield start, end, [(n, max(entries[n].start - start, 0), min(entries[n].end, end) - start) for n in inside]
        inside = [name for name in inside if entries[name].end > end]
        start = end


def _scan_block(block: memoryview, parts: list[_Part], entries: dict[str, StoredTensor]) -> Iterator[tuple[str, int]]:
    """`_max_abs_bits` of each part."""
    alike = defaultdict(list)
    for part in parts:
        width = SCANNED_BYTES[entries[part[0]].dtype]
        if len(parts) < _MANY_PARTS or part[2] - part[1] < width:
            yield part[0], _max_abs_bits(block[part[1] : part[2]], entries[part[0]].dtype)
        else:
            alike[width, part[1] % width].append(part)
    for (width, offset), group in alike.items():
        names, *ranges = zip(*group, strict=True)
        bits = np.frombuffer(block, f"<u{width}", (len(block) - offset) // width, offset)
        magnitudes = np.zeros(len(bits) + 1, bits.dtype)  # reduceat takes no index past the last value
        np.bitwise_and(bits, bits.dtype.type((1 << (8 * width - 1)) - 1), out=magnitudes[:-1])
        bounds = (np.array(ranges).T.ravel() - offset) // width
        yield from zip(names, np.maximum.reduceat(magnitudes, bounds)[::2].tolist(), strict=True)


def _max_abs_bits(chunk: bytes | memoryview, dtype: str) -> int:
    """The bit pattern of the largest magnitude.

    Without its sign, a float sorts like an integer, with infinity and NaN last. Read as signed integers, the
    maximum is the largest positive value; read as unsigned, the largest negative one, if there is any.
    """
    width = SCANNED_BYTES[dtype]
    if not (count := len(chunk) // width):
        return 0
    signed, unsigned = (int(np.frombuffer(chunk, f"<{kind}{width}", count).max()) for kind in "iu")
    return max(signed, unsigned & ((1 << (8 * width - 1)) - 1))


def _as_float(bits: int, dtype: str) -> float:
    if SCANNED_BYTES[dtype] == 1:
        import ml_dtypes  # few files need it

        return float(np.uint8(bits).view(ml_dtypes.float8_e4m3fn if dtype == "F8_E4M3" else ml_dtypes.float8_e5m2))
    whole = bits << 16 if dtype == "BF16" else bits  # the upper half of a float32
    return float(struct.unpack_from(_STRUCT_FORMATS[dtype], whole.to_bytes(8, "little"))[0])
