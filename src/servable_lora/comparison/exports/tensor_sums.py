"""How one exported tensor differs from the base model's and from the trained one. It is read a few rows at a time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from servable_lora.comparison import kept
from servable_lora.comparison.exports.matrices import Matrix, as_float32
from servable_lora.repair.arrays import Array, LazyArray
from servable_lora.repair.merge_plan import Change

GROUPS = 32
"""The rows of all tensors are dealt out to this many groups, from which the interval is found."""
LOST_BELOW = 0.3

_BLOCK_VALUES = 1 << 17
_SAMPLED_ROWS = 128
_BFLOAT16_ERROR = 0.0035  # relative to the weights, after two roundings
_FLOAT16_ERROR = 0.0005
_SMALLEST_SHARE = 1e-3  # of the mean square. A row or a column of zeros must not outweigh all others
_NOISE_DIRECTIONS = 0.05
"""A trained update lies along the few directions that matter for the output, and rounding errors lie along all.

So those count only with this number, divided by the matrix's smaller side. docs/benchmarks.md shows how that fits.
"""


class TensorSums(NamedTuple):
    """For one tensor, where `want` is the trained update and `got` is the export less the base model."""

    key: str
    want_want: kept.Numbers
    got_want: kept.Numbers
    got_got: kept.Numbers
    unexplained: float = 0.0
    """The sum of the squared differences that neither the update nor the export's type explains."""
    noise_weight: float = 1.0
    """How much of its rounding errors counts against the update."""
    has_lost_update: bool = False
    """Whether it lacks an update that is too large to be rounded away."""
    quantization_error: float = 0.0
    """The sum of its squares, as a share of that of the weights."""

    @property
    def scale(self) -> float:
        size = self.want_want.sum()
        return float(self.got_want.sum() / size) if size else 0.0

    @property
    def residual(self) -> kept.Numbers:
        return self.got_got - 2 * self.scale * self.got_want + self.scale**2 * self.want_want


def sums_of(key: str, change: Change, base: Matrix, exported: Matrix, was_trained_quantized: bool) -> TensorSums:
    """Each difference is taken relative to the weights of its row and of its column, as the output feels it."""
    height = min(math.prod(change.start.shape[:-1]), exported.height)
    sample = base.rows(0, min(base.height, height, _SAMPLED_ROWS))
    mean_square = float(np.square(sample).mean()) or 1.0
    by_column = np.maximum(np.square(sample).mean(axis=0) / mean_square, _SMALLEST_SHARE)
    column_factors = by_column**-0.5 if len(sample) > 1 else 1.0

    relative = np.zeros((3, height))
    plain = np.zeros(3)  # want·want, got·want and got·got, as `relative` has them for each row
    size = 0.0
    with np.errstate(all="ignore"):  # the caller reports values that are not finite
        for first, original, want in _blocks(change, base, height):
            rows = np.s_[first : first + len(original)]
            got = exported.rows(rows.start, rows.stop) - original
            row_sizes = _row_products(original, original)
            size += float(row_sizes.sum())
            plain[2] += np.vdot(got, got)
            if want is None:
                continue

            plain[:2] += np.vdot(want, want), np.vdot(got, want)
            want *= column_factors
            got *= column_factors
            products = [_row_products(want, want), _row_products(got, want), _row_products(got, got)]
            by_row = np.where(row_sizes > 0, row_sizes / base.width, mean_square)
            relative[:, rows] = products / np.maximum(by_row, _SMALLEST_SHARE * mean_square)

    update, along_update, difference = map(float, plain)
    values = height * base.width
    if change.is_none:
        relative[2] = difference / mean_square / height

    has_fine_values = _is_bfloat16(sample) and not _is_bfloat16(exported.rows(0, len(sample)))
    rounding = (size + update) * _relative_error(exported.bits, has_fine_values) ** 2
    residual = difference - along_update**2 / update if update else difference
    if exported.group and exported.width % exported.group == 0:
        rounding = _error_of_steps(exported, height, size, residual)
    noise_weight = _NOISE_DIRECTIONS / min(height, base.width)
    smallest_update = rounding
    if exported.is_quantized:  # its errors do not depend on the update, and so average out
        smallest_update = 50 * rounding / values
    if base.is_quantized or (was_trained_quantized and height > 1):
        # After QLoRA, tools merge into the quantized base model or into the original. Either is as good.
        rounding += size * _relative_error(min(base.bits, 4), has_fine_values=False) ** 2
        smallest_update += 50 * rounding / values
        if not exported.is_quantized:
            noise_weight = 0.0

    unexplained = max(residual - rounding, 0.0) / mean_square
    want_want, got_want, got_got = map(by_group, relative)
    has_lost_update = update > smallest_update and abs(along_update) < LOST_BELOW * update
    error = residual / size if exported.is_quantized and not base.is_quantized and size else 0.0
    return TensorSums(key, want_want, got_want, got_got, unexplained, noise_weight, has_lost_update, error)


def _error_of_steps(exported: Matrix, height: int, size: float, residual: float) -> float:
    """Return the largest sum of squared errors that rounding explains, where a group's largest value sets its step."""
    steps_to_maximum = math.pow(2, int(exported.bits) - 1)
    per_maximum = exported.slack**2 / 12 / steps_to_maximum**2
    if_normal = per_maximum * 5 * size  # of 32 normally distributed values, the largest has five times the mean square
    if residual <= if_normal:  # which saves reading it again
        return if_normal

    maxima = 0.0
    step = max(_BLOCK_VALUES // exported.width, 1)
    for first in range(0, height, step):
        groups = exported.rows(first, min(first + step, height)).reshape(-1, exported.group)
        maxima += float(np.square(groups).max(axis=1).sum())
    return per_maximum * exported.group * maxima


def _row_products(one: Array, other: Array) -> Array:
    products: Array = np.matmul(one[:, None, :], other[:, :, None])[:, 0, 0]
    return products


def by_group(by_row: Array) -> kept.Numbers:
    return np.bincount(np.arange(len(by_row)) % GROUPS, by_row, GROUPS).astype(np.float64)


def _is_bfloat16(values: Array) -> bool:
    return not (np.ascontiguousarray(values).view(np.uint32) & 0xFFFF).any()


def _relative_error(bits: float, has_fine_values: bool) -> float:
    """Return the largest root mean square of the errors, relative to that of the weights, that a type explains."""
    if bits < 16:
        return min(0.3 * math.pow(2, 0.6 * (4 - bits)), 0.7)  # 30% for 4 bits, and 6% for 8
    return _FLOAT16_ERROR if has_fine_values else _BFLOAT16_ERROR


def _blocks(change: Change, base: Matrix, height: int) -> Iterator[tuple[int, Array, Array | None]]:
    """Yield the number of a block's first row, the base model's rows, and the update to them if there is one."""
    trained = None
    if not (change.is_none or change.is_plain_update):
        if base.is_quantized and not isinstance(change.start, LazyArray):
            change = change.starting_from(LazyArray.of(base.whole()))
        trained = Matrix.of(change.apply(np.dtype(np.float32)), 32)

    step = max(_BLOCK_VALUES // base.width, 1)
    for first in range(0, height, step):
        end = min(first + step, height)
        original = _padded_rows(base, first, end)
        if trained:
            yield first, original, trained.rows(first, end) - original
        elif change.is_none:
            yield first, original, None
        else:
            yield first, original, as_float32(change.update_to_rows(first, end))


def _padded_rows(base: Matrix, first: int, end: int) -> Array:
    """A token that training has added counts as a row of zeros in the base model."""
    if end <= base.height:
        return base.rows(first, end)
    rows = np.zeros((end - first, base.width), np.float32)
    if first < base.height:
        rows[: base.height - first] = base.rows(first, base.height)
    return rows
