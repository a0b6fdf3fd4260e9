"""The stages `base` and `adapter` for an export, from its weights, a few rows at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from servable_lora.artifacts import keys
from servable_lora.artifacts.stages import Kept, Stage
from servable_lora.comparison import kept
from servable_lora.comparison.exports.matrices import Matrix, as_float32
from servable_lora.repair.arrays import Array, LazyArray
from servable_lora.repair.merge_plan import Change, MergePlan
from servable_lora.text import count, some

GROUPS = 32
"""The rows of all tensors are dealt out to this many groups, from which the interval is found."""
IF_LOST = (
    "Merge the adapter into the base model once, in float32, as `servable-lora fix --merge` does, and keep more bits. "
    "Or serve the adapter itself."
)
IF_UNCLEAR = "Serve the export, and compare with that server."

_BLOCK_VALUES = 1 << 16
_BFLOAT16_ERROR = 0.0035  # relative to the weights, after two roundings
_FLOAT16_ERROR = 0.0005
_NOISE_DIRECTIONS = 1.0
_NOISE_DOUBT = 3.0
_UNUSED_PARTS = ("mtp.", "inv_freq", "masked_bias", "attn.bias")
_SAME_BASE = "Merge the adapter into the model and the revision that it was trained on."


class ExportedWeights(Protocol):
    is_rescaled: bool
    """Whether its tool has moved scales between layers, as AWQ and SmoothQuant do. That leaves the output the same."""

    def find(self, key: str, base: Matrix) -> Matrix | None:
        """The weight that has this name in the base model's files, laid out as it is there."""


class TensorSums(NamedTuple):
    """For one tensor, where `want` is the trained update and `got` is the export less the base model."""

    key: str
    want_want: kept.Numbers
    got_want: kept.Numbers
    got_got: kept.Numbers
    rounding: float = 0.0
    """The largest sum of squared errors that the export's type explains."""
    noise_weight: float = 1.0
    """How much of such an error counts against the update."""
    smallest_update: float = 0.0
    """An update whose sum of squares is above this cannot have been rounded away."""

    @property
    def scale(self) -> float:
        size = self.want_want.sum()
        return float(self.got_want.sum() / size) if size else 0.0

    @property
    def residual(self) -> kept.Numbers:
        return self.got_got - 2 * self.scale * self.got_want + self.scale**2 * self.want_want

    @property
    def unexplained(self) -> float:
        return max(float(self.residual.sum()) - self.rounding, 0.0)


class Measured(NamedTuple):
    base: Stage
    adapter: Stage
    kept: Kept | None = None


def compare_weights(
    plan: MergePlan,
    base: dict[str, Matrix],
    export: ExportedWeights,
    was_trained_quantized: bool,
    report: Callable[[int, int], None],
) -> Measured:
    """`report` is told how many values have been compared, and of how many."""
    sums = []
    missing = []
    misshapen = []
    total = sum(math.prod(change.start.shape) for change in plan.changes.values())
    done = 0
    for key, change in plan.changes.items():
        original = base.get(key) or base[plan.base.embedding or ""]  # a tied head has no tensor of its own
        exported = export.find(key, original)
        if exported is None:
            if not change.is_none or not _may_be_left_out(key):
                missing.append(key)
        elif not _fits(exported, change):
            misshapen.append(key)
        elif not _is_repeated_head(key, plan) and not (export.is_rescaled and change.is_none and original.height == 1):
            if export.is_rescaled and exported.is_quantized:
                exported = _with_scales_undone(exported, original)
            sums.append(_sums(key, change, original, exported, was_trained_quantized))
        done += math.prod(change.start.shape)
        report(done, total)

    if misshapen:
        detail = f"{count(len(misshapen), 'tensor')} have another shape than in training ({some(misshapen)})."
        return Measured(Stage("base", "differs", detail, _SAME_BASE), Stage("adapter", "not-compared", detail))
    broken = [one.key for one in sums if not np.isfinite(one.got_got).all()]
    if broken:
        detail = f"The export has NaN or infinite values ({some(broken)})."
        return Measured(Stage("base", "differs", detail, "Export it in bfloat16."), Stage("adapter", "not-compared"))

    base_stage = _base_stage(sums, export.is_rescaled)
    adapter_stage, share = judge_update(sums, has_other_base=base_stage.result == "differs")
    if missing and adapter_stage.result != "differs":
        detail = f"{count(len(missing), 'tensor')} of the trained model were not found in it ({some(missing)})."
        adapter_stage = Stage("adapter", "not-compared", detail, IF_UNCLEAR)
        if base_stage.result == "same":
            base_stage = Stage("base", "not-compared", detail)
    return Measured(base_stage, adapter_stage, share)


def _may_be_left_out(key: str) -> bool:
    return keys.is_tower(key) or any(part in key for part in _UNUSED_PARTS)


def _fits(exported: Matrix, change: Change) -> bool:
    """An embedding may have been padded with further rows."""
    shape = tuple(change.start.shape)
    if len(shape) == len(exported.shape) == 2:
        return exported.width == shape[1] and exported.height >= shape[0]
    return exported.shape == shape


def _is_repeated_head(key: str, plan: MergePlan) -> bool:
    """Whether this is a tied head that training did not change. It is compared as the embedding."""
    embedding = plan.changes.get(plan.base.embedding or "")
    return key == plan.tied_head and embedding is not None and embedding.is_none and plan.changes[key].is_none


def _with_scales_undone(exported: Matrix, base: Matrix) -> Matrix:
    """Find the factor of each row and of each column by least squares, and divide by them."""
    values = exported.rows(0, base.height)
    original = base.rows(0, base.height)
    for _ in range(3):
        for sums, place in [("ij,ij->j", np.s_[None, :]), ("ij,ij->i", np.s_[:, None])]:
            with np.errstate(all="ignore"):
                factors = np.einsum(sums, values, original) / np.einsum(sums, original, original)
            values /= np.where(factors > 0, factors, 1)[place]
    return Matrix.of(values, exported.bits)


def _sums(key: str, change: Change, base: Matrix, exported: Matrix, was_trained_quantized: bool) -> TensorSums:
    height = math.prod(change.start.shape[:-1])
    by_row = np.zeros((3, height))
    size = 0.0
    has_fine_values = False
    with np.errstate(all="ignore"):  # the caller reports values that are not finite
        for first, original, want in _blocks(change, base):
            rows = np.s_[first : first + len(original)]
            values = exported.rows(rows.start, rows.stop)
            if first == 0:
                has_fine_values = _is_bfloat16(original) and not _is_bfloat16(values)
            got = values - original
            size += float(np.vdot(values, values))
            by_row[2, rows] = np.einsum("ij,ij->i", got, got)
            if want is not None:
                by_row[0, rows] = np.einsum("ij,ij->i", want, want)
                by_row[1, rows] = np.einsum("ij,ij->i", got, want)

    values_in_all = height * exported.width
    noise_weight = _NOISE_DIRECTIONS / min(height, exported.width)
    rounding = size * _relative_error(exported.bits, has_fine_values) ** 2
    smallest_update = rounding
    if exported.is_quantized:  # its errors do not depend on the update, and so average out
        smallest_update = 50 * rounding / values_in_all

    had_quantized_base = base.is_quantized or (was_trained_quantized and height > 1)
    if had_quantized_base and by_row[2].sum() > 0:
        # After QLoRA, tools merge into the quantized base model or into the original. Either is as good.
        rounding += size * _relative_error(min(base.bits, 4), has_fine_values=False) ** 2
        smallest_update += 50 * rounding / values_in_all
        noise_weight *= exported.is_quantized
    want_want, got_want, got_got = map(by_group, by_row)
    return TensorSums(key, want_want, got_want, got_got, rounding, noise_weight, smallest_update)


def by_group(by_row: Array) -> kept.Numbers:
    return np.bincount(np.arange(len(by_row)) % GROUPS, by_row, GROUPS).astype(np.float64)


def _is_bfloat16(values: Array) -> bool:
    return not (np.ascontiguousarray(values).view(np.uint32) & 0xFFFF).any()


def _relative_error(bits: float, has_fine_values: bool) -> float:
    """Return the largest root mean square of the errors, relative to that of the weights, that a type explains."""
    if bits < 16:
        return min(0.3 * math.pow(2, 0.6 * (4 - bits)), 0.7)  # 30% for 4 bits, and 6% for 8
    return _FLOAT16_ERROR if has_fine_values else _BFLOAT16_ERROR


def _blocks(change: Change, base: Matrix) -> Iterator[tuple[int, Array, Array | None]]:
    """Yield the number of a block's first row, the base model's rows, and the update to them if there is one."""
    trained = None
    if not (change.is_none or change.is_plain_update):
        if base.is_quantized and not isinstance(change.start, LazyArray):
            change = change.starting_from(LazyArray.of(base.whole()))
        trained = Matrix.of(change.apply(np.dtype(np.float32)), 32)

    height = math.prod(change.start.shape[:-1])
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


def _base_stage(sums: Sequence[TensorSums], is_rescaled: bool) -> Stage:
    """A tensor that training has changed counts only if its difference is far larger than the update."""
    other = [one for one in sums if one.unexplained > 10 * one.want_want.sum()]
    if other:
        detail = (
            f"{len(other)} of its {len(sums)} tensors differ from the base model's by more than rounding and the "
            f"adapter explain ({some([one.key for one in other])})."
        )
        return Stage("base", "differs", detail, _SAME_BASE)
    if is_rescaled:
        return Stage("base", "not-compared", "Its tool has moved scales between the layers. The rest is the same.")
    return Stage("base", "same", f"In {count(len(sums), 'tensor')}.")


def judge_update(sums: Sequence[TensorSums], *, has_other_base: bool = False) -> tuple[Stage, Kept | None]:
    want_want = np.sum([one.want_want for one in sums], axis=0)
    got_want = np.sum([one.got_want for one in sums], axis=0)
    if not np.any(want_want):
        return Stage("adapter", "not-compared", "No tensor that the adapter changes was found in it.", IF_UNCLEAR), None

    scale = got_want.sum() / want_want.sum()
    rounding = np.zeros(GROUPS)
    other_changes = np.zeros(GROUPS)
    for one in sums:
        other_changes += (one.scale - scale) ** 2 * one.want_want
        if not has_other_base:
            rounding += one.noise_weight * one.residual
            other_changes += one.unexplained / GROUPS

    share = kept.estimate(kept.Sums(want_want, got_want, other_changes), rounding, _NOISE_DOUBT)
    stage = kept.adapter_stage(share, "By the weights", IF_LOST, IF_UNCLEAR)
    lost = [one.key for one in sums if one.want_want.sum() > one.smallest_update and abs(one.scale) < 0.3]
    if lost and not has_other_base and not kept.is_missing(share):
        detail = f"By the weights, {share.in_words()}. The update is missing from {some(lost)}."
        return Stage("adapter", "differs", detail, IF_LOST), share
    return stage, share
