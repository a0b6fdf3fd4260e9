"""The weights in a model's folder: plain, or quantized by bitsandbytes, by llm-compressor or to FP8."""

import functools
import math
from collections.abc import Callable, Mapping

import numpy as np

from servable_lora.comparison.exports.matrices import Matrix, stored_matrix, stored_rows
from servable_lora.errors import ReadError
from servable_lora.formats.small_files import decode_object
from servable_lora.formats.stored import FLOAT_BYTES, StoredTensor
from servable_lora.repair import arrays
from servable_lora.repair.arrays import Array

Entries = Mapping[str, StoredTensor]
Rows = Callable[[int, int], Array]

_FLOAT4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")
_PARTS = (
    *(".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", *_STATES, ".SCB", ".weight_format"),
    *("_scale", "_scale_inv", "_zero_point", ".weight_shape", "_g_idx"),
)
"""The endings of the tensors that only describe a quantized one."""


def read_matrices(entries: Entries) -> dict[str, Matrix]:
    """Return each weight by the name that it has in a model that is not quantized."""
    is_quantized = any(entry.dtype not in FLOAT_BYTES for key, entry in entries.items() if ".weight" in key)
    matrices = {}
    for key, entry in entries.items():
        if key.endswith(".qweight"):
            raise ReadError("its weights are in the format of AutoGPTQ or AutoAWQ, which is not read")
        if is_quantized and key.endswith(_PARTS):
            continue

        name = key.removesuffix("_packed")
        try:
            matrix = _matrix(entries, name, entry)
        except (LookupError, TypeError, ValueError, ZeroDivisionError):
            raise ReadError(f"{name} is quantized in a way that is not read") from None
        if matrix:
            matrices[name] = matrix
    return matrices


def _matrix(entries: Entries, name: str, entry: StoredTensor) -> Matrix | None:
    for state in _STATES:
        if name + state in entries:
            return _bitsandbytes_4bit(entries, name, entries[name + state])

    row_maxima = entries.get(name.removesuffix("weight") + "SCB")
    if row_maxima and name.endswith(".weight"):
        matrix = _scaled(stored_matrix(entry), stored_matrix(row_maxima).whole()[:, None] / 127)
        return matrix._replace(group=matrix.width)

    if entry.dtype in FLOAT_BYTES:
        return stored_matrix(entry)
    if f"{name}_scale" in entries or f"{name}_scale_inv" in entries:
        return _with_scales(entries, name, entry)
    if entry.dtype.startswith("F8"):
        return stored_matrix(entry)
    return None  # such as a mask or a list of positions


def _bitsandbytes_4bit(entries: Entries, name: str, state_entry: StoredTensor) -> Matrix:
    """Each half of a byte is an index into a table. Each block of values has a scale, which may be quantized too."""
    state = decode_object(arrays.read(state_entry).tobytes(), state_entry.path.name)
    height, width = map(int, state["shape"])
    block = int(state["blocksize"])
    entry = entries[name]
    if 2 * (entry.end - entry.start) < height * width or min(height, width, block) < 1:
        raise ValueError
    as_bytes = StoredTensor(entry.path, "U8", (entry.end - entry.start, 1), entry.start, entry.end)

    def read(part: str) -> Array:
        return arrays.read(entries[f"{name}.{part}"])

    def load() -> Rows:
        scales = read("absmax")
        if "nested_offset" in state:
            outer = np.repeat(read("nested_absmax"), state["nested_blocksize"])[: len(scales)]
            scales = read("nested_quant_map")[scales] * outer + np.float32(state["nested_offset"])
        table = read("quant_map").astype(np.float32)
        pairs = _pair_table(np.repeat(table, 16), np.tile(table, 16))

        def rows(first: int, end: int) -> Array:
            blocks = np.s_[first * width // block : math.ceil(end * width / block)]
            start = blocks.start * block
            raw = stored_rows(as_bytes, start // 2, min(blocks.stop * block // 2, as_bytes.shape[0]))
            values = np.zeros((blocks.stop - blocks.start, block), np.float32)
            values.reshape(-1)[: 2 * len(raw)] = pairs.take(raw.reshape(-1)).view(np.float32)
            values *= scales[blocks, None]
            return values.reshape(-1)[first * width - start : end * width - start].reshape(-1, width)

        return rows

    return Matrix((height, width), _on_use(load), 4, block)


def _pair_table(first: Array, second: Array) -> Array:
    """Return the two values for each byte, joined into one item so that a single look-up gives both."""
    return np.stack([first, second], axis=1).astype(np.float32).view(np.uint64)[:, 0]


def _on_use(load: Callable[[], Rows]) -> Rows:
    """Read a tensor's scales with its first rows. They are kept only for the tensor that was read last."""

    def rows(first: int, end: int) -> Array:
        return _loaded(load)(first, end)

    return rows


@functools.lru_cache(maxsize=2)  # the base model's tensor, and the export's
def _loaded(load: Callable[[], Rows]) -> Rows:
    return load()


def _with_scales(entries: Entries, name: str, entry: StoredTensor) -> Matrix:
    """compressed-tensors and FP8 store `weight / scale + zero_point`, with a scale for each tile of the weight."""
    values = stored_matrix(entry)
    if f"{name}_packed" in entries:
        values = _unpacked(entry, entries.get(f"{name}_shape"))
    scale_entry = entries.get(f"{name}_scale") or entries[f"{name}_scale_inv"]

    def read(part: str) -> Array | None:
        found = entries.get(f"{name}_{part}")
        return arrays.read(found) if found else None

    def load() -> Rows:
        scales = stored_matrix(scale_entry).whole()
        if scale_entry.dtype == "U8":  # MXFP4 stores exponents
            scales = np.exp2(scales - 127)
        scales = scales.reshape(len(scales) if scales.ndim else 1, -1)
        global_scale = read("global_scale")
        if global_scale is not None:
            scales = scales / global_scale.astype(np.float32)

        zero_points = read("zero_point")
        if zero_points is not None and zero_points.dtype == np.int32 and zero_points.size < scales.size:
            zero_points = _from_words(np.ascontiguousarray(zero_points.T), int(values.bits))[:, : len(scales)].T
        return _scaled(values, scales, zero_points, read("g_idx")).rows

    group = 0
    if entry.dtype in ("I8", "I32") and scale_entry.shape[:1] == (values.height,):
        group = values.width // scale_entry.shape[-1]
    return values._replace(rows=_on_use(load), group=group, slack=3.0)  # GPTQ makes larger errors on purpose


def _scaled(values: Matrix, scales: Array, zero_points: Array | None = None, groups: Array | None = None) -> Matrix:
    tile_height = _tile_size(values.height, scales.shape[0])
    if groups is None or groups.min() < 0:
        groups = np.arange(values.width) // _tile_size(values.width, scales.shape[1])

    def spread(tiles: Array, first: int, end: int) -> Array:
        for_rows = tiles[np.arange(first, end) // tile_height].astype(np.float32)
        return for_rows if tiles.shape[1] == 1 else for_rows.take(groups, axis=1)

    def rows(first: int, end: int) -> Array:
        block = values.rows(first, end)
        if zero_points is not None:
            block -= spread(zero_points.reshape(scales.shape), first, end)
        block *= spread(scales, first, end)
        return block

    return values._replace(rows=rows)


def _tile_size(size: int, tiles: int) -> int:
    """If the last tile is only a part of one, the size is the power of two that gives this number of tiles."""
    if size % tiles == 0:
        return size // tiles
    return int(2 ** math.ceil(math.log2(size / tiles)))


def _unpacked(entry: StoredTensor, shape_entry: StoredTensor | None) -> Matrix:
    height, stored_width = entry.shape
    if entry.dtype == "U8":  # two 4-bit floats in each byte
        table = np.concatenate([_FLOAT4, -_FLOAT4])
        pairs = _pair_table(np.tile(table, 16), np.repeat(table, 16))
        return Matrix(
            (height, 2 * stored_width),
            lambda first, end: pairs.take(stored_rows(entry, first, end)).view(np.float32),
            4,
        )

    if shape_entry is None:
        raise ValueError
    width = int(arrays.read(shape_entry)[1])
    (bits,) = (bits for bits in (4, 8) if math.ceil(width * bits / 32) == stored_width)
    return Matrix(
        (height, width), lambda first, end: _from_words(stored_rows(entry, first, end), bits)[:, :width], bits
    )


def _from_words(words: Array, bits: int) -> Array:
    """Return the integers in rows of 32-bit words. Each has half of its range added, and the first is lowest."""
    raw = words.view(np.uint8)
    if bits == 8:
        return raw.astype(np.float32) - 128
    table = np.arange(16) - 8
    return _pair_table(np.tile(table, 16), np.repeat(table, 16)).take(raw).view(np.float32)
