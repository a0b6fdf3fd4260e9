"""Hashing a weights file and scanning its values, in one pass and in bounded memory."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from servable_lora.formats.erasure import ZeroRuns
from servable_lora.formats.headers import read_header
from servable_lora.formats.small_files import unreadable
from servable_lora.formats.stored import FLOAT_BYTES, StoredTensor, as_values, chunks, shrank

BLOCK_BYTES = 1 << 21
_MANY_PARTS = 64  # from here on, one numpy call for each tensor costs more than a copy of the block
SCANNED_BYTES = FLOAT_BYTES | {"F8_E4M3": 1, "F8_E5M2": 1}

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
    sha = hashlib.sha256()
    zeros = ZeroRuns()
    hashing: deque[Future[None]] = deque()
    erased: tuple[str, ...] = ()

    try:
        size = path.stat().st_size
        maxima = _Maxima(list(floats.values()))
        with path.open("rb") as file, ThreadPoolExecutor(1) as hasher:
            start = 0
            while start < size:
                end = maxima.end_of_value(min(start + BLOCK_BYTES, size))
                block = memoryview(file.read(end - start))
                if len(block) < end - start:
                    raise shrank(path)
                hashing.append(hasher.submit(sha.update, block))
                maxima.add(block, start)
                zeros.add(block, start)
                if len(hashing) > 4:
                    hashing.popleft().result()
                if progress:
                    progress(end, size)
                start = end

        if path.suffix == ".safetensors":
            erased = zeros.erased_tensors(path, floats, size)
    except OSError as error:
        raise unreadable(path, error) from error

    magnitudes = dict(zip(floats, maxima.as_floats(), strict=True))
    tensors = {name: Tensor(entry.dtype, entry.shape, magnitudes.get(name)) for name, entry in entries.items()}
    for name in erased:
        tensors[name] = msgspec.structs.replace(tensors[name], is_erased=True)
    return tensors, Digest(size, sha.hexdigest())


def max_abs(blocks: Iterable[bytes | memoryview], dtype: str) -> float:
    bits = max((_max_abs_bits(block, dtype) for block in blocks), default=0)
    return float(_as_floats(np.array([bits], np.uint64), dtype)[0])


def digest(path: Path) -> Digest:
    sha = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            sha.update(block)
        return Digest(file.tell(), sha.hexdigest())


class _Maxima:
    """The largest magnitude of each float tensor, as a file is read from its start.

    The tensors are columns of arrays here, so that a block of thousands of small ones takes no Python step for each.
    """

    def __init__(self, entries: list[StoredTensor]) -> None:
        self._dtypes = [entry.dtype for entry in entries]
        self._widths = np.array([SCANNED_BYTES[dtype] for dtype in self._dtypes], np.int64)
        self._starts = np.array([entry.start for entry in entries], np.int64)
        self._ends = np.array([entry.end for entry in entries], np.int64)
        self._bits = np.zeros(len(entries), np.uint64)
        for index, entry in enumerate(entries):
            if entry.strides:  # a pickled view has other values between its own, so it is read by itself
                self._bits[index] = max(_max_abs_bits(chunk, entry.dtype) for chunk in chunks(entry))
                self._ends[index] = entry.start

    def end_of_value(self, place: int) -> int:
        """Return the first place from here on at which a block can end without cutting a value in two."""
        around = np.flatnonzero((self._starts < place) & (self._ends > place))
        if not len(around):
            return place
        return place + int((self._starts[around[0]] - place) % self._widths[around[0]])

    def add(self, block: memoryview, offset: int) -> None:
        starts = np.maximum(self._starts - offset, 0)
        ends = np.minimum(self._ends - offset, len(block))
        inside = np.flatnonzero(ends - starts >= self._widths)
        if len(inside) < _MANY_PARTS:
            for index in inside.tolist():
                bits = _max_abs_bits(block[starts[index] : ends[index]], self._dtypes[index])
                self._bits[index] = max(int(self._bits[index]), bits)
            return

        widths = self._widths[inside]
        shifts = starts[inside] % widths
        for width in set(widths.tolist()):
            for shift in set(shifts[widths == width].tolist()):
                group = inside[(widths == width) & (shifts == shift)]
                bits_in_block = _maxima_of_ranges(block[shift:], width, starts[group] - shift, ends[group] - shift)
                self._bits[group] = np.maximum(self._bits[group], bits_in_block)

    def as_floats(self) -> list[float]:
        dtypes = np.array(self._dtypes)
        values = np.zeros(len(dtypes))
        for dtype in set(self._dtypes):
            chosen = dtypes == dtype
            values[chosen] = _as_floats(self._bits[chosen], dtype)
        floats: list[float] = values.tolist()
        return floats


def _maxima_of_ranges(
    block: memoryview, width: int, starts: NDArray[np.int64], ends: NDArray[np.int64]
) -> NDArray[np.uint64]:
    """Return the bit pattern of the largest magnitude in each range of bytes."""
    bits = np.frombuffer(block, f"<u{width}", len(block) // width)
    magnitudes = np.zeros(len(bits) + 1, bits.dtype)  # reduceat takes no index past the last value
    without_sign = (1 << (8 * width - 1)) - 1
    np.bitwise_and(bits, bits.dtype.type(without_sign), out=magnitudes[:-1])

    # reduceat also reduces the gap after each range, which is short only if the ranges are in order.
    order = np.argsort(starts)
    bounds = np.column_stack([starts[order], ends[order]]).ravel() // width
    maxima = np.empty(len(starts), np.uint64)
    maxima[order] = np.maximum.reduceat(magnitudes, bounds)[::2]
    return maxima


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


def _as_floats(bits: NDArray[np.uint64], dtype: str) -> NDArray[np.float64]:
    """Return the numbers that these bit patterns stand for."""
    width = SCANNED_BYTES[dtype]
    stored = bits.astype(f"<u{width}")
    if width == 1:
        import ml_dtypes  # few files need it

        float8 = ml_dtypes.float8_e4m3fn if dtype == "F8_E4M3" else ml_dtypes.float8_e5m2
        return np.asarray(stored.view(float8), np.float64)
    with np.errstate(invalid="ignore"):  # some bit patterns are a NaN that signals
        return as_values(stored.tobytes(), dtype).astype(np.float64)
