"""The stages `base` and `adapter` for an export, from its weights."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import msgspec
import numpy as np

from servable_lora.artifacts import keys
from servable_lora.artifacts.stages import Kept, Stage
from servable_lora.comparison import kept
from servable_lora.comparison.exports.matrices import Matrix
from servable_lora.comparison.exports.tensor_sums import GROUPS, LOST_BELOW, TensorSums, sums_of
from servable_lora.repair.merge_plan import Change, MergePlan
from servable_lora.text import count, some

IF_LOST = (
    "Merge the adapter into the base model once, in float32, as `servable-lora fix --merge` does, and keep more bits. "
    "Or serve the adapter itself."
)
IF_UNCLEAR = "Serve the export, and compare with that server."

_NOISE_DOUBT = 3.0
"""The effect of quantization on the output is only estimated, and may be this many times larger or smaller."""
_LOSS_PER_ERROR = 20.0
"""Quantization can blunt even a strong fine-tune, by up to this many times the weights' relative squared error."""
_LARGEST_LOSS = 0.17  # as 4 bits did to SmolLM2-135M
_UNUSED_PARTS = ("mtp.", "inv_freq", "masked_bias", "attn.bias")
_SAME_BASE = (
    "Merge the adapter into the model and the revision that it was trained on. "
    "If that was a quantized model, as in QLoRA, pass it with --base."
)


class ExportedWeights(Protocol):
    has_own_head: bool
    is_rescaled: bool
    """Whether its tool has moved scales between layers, as AWQ and SmoothQuant do. That leaves the output the same."""

    def find(self, key: str, base: Matrix) -> Matrix | None:
        """The weight that has this name in the base model's files, laid out as it is there."""


class Measured(NamedTuple):
    base: Stage
    adapter: Stage
    kept: Kept | None = None


def compare_weights(
    plan: MergePlan,
    base: dict[str, Matrix],
    export: ExportedWeights,
    was_trained_quantized: bool,
    token_count: int,
    report: Callable[[int, int], None],
) -> Measured:
    """`report` is told how many values have been compared, and of how many."""
    sums = []
    missing = []
    misshapen = []
    total = sum(math.prod(change.start.shape) for change in plan.changes.values())
    done = 0
    vocabulary = {key for key in plan.changes if key == plan.base.embedding or key.endswith("lm_head.weight")}
    for key, change in plan.changes.items():
        original = base.get(key) or base[plan.base.embedding or ""]  # a tied head has no tensor of its own
        exported = export.find(key, original)
        is_rescaled_norm = export.is_rescaled and change.is_none and original.height == 1
        if exported is None:
            if not change.is_none or not _may_be_left_out(key):
                missing.append(key)
        elif not _fits(exported, change, token_count if key in vocabulary else None):
            misshapen.append(key)
        elif not (_is_repeated_head(key, plan, export) or is_rescaled_norm):
            if export.is_rescaled and exported.is_quantized:
                exported = _with_scales_undone(exported, original)
            sums.append(sums_of(key, change, original, exported, was_trained_quantized))
        done += math.prod(change.start.shape)
        report(done, total)

    if misshapen:
        detail = (
            f"It has other shapes than the trained model, in {count(len(misshapen), 'tensor')} ({some(misshapen)})."
        )
        return Measured(Stage("base", "differs", detail, _SAME_BASE), Stage("adapter", "not-compared", detail))
    broken = [one.key for one in sums if not np.isfinite(one.got_got).all()]
    if broken:
        detail = f"The export has NaN or infinite values ({some(broken)})."
        return Measured(Stage("base", "differs", detail, "Export it in bfloat16."), Stage("adapter", "not-compared"))

    base_stage = _base_stage(sums, export.is_rescaled)
    adapter_stage, share = judge_update(sums, has_other_base=base_stage.result == "differs")
    if missing and adapter_stage.result != "differs":
        detail = (
            f"It lacks {count(len(missing), 'tensor')} of the trained model, or names them otherwise ({some(missing)})."
        )
        adapter_stage = Stage("adapter", "not-compared", detail, IF_UNCLEAR)
        if base_stage.result == "same":
            base_stage = Stage("base", "not-compared", detail)
    return Measured(base_stage, adapter_stage, share)


def _may_be_left_out(key: str) -> bool:
    return keys.is_tower(key) or any(part in key for part in _UNUSED_PARTS)


def _fits(exported: Matrix, change: Change, token_count: int | None) -> bool:
    """An embedding needs a row for each token. Further rows are padding."""
    shape = tuple(change.start.shape)
    if token_count is None:
        return exported.shape == shape
    return exported.shape[1:] == shape[1:] and exported.height >= min(shape[0], token_count or shape[0])


def _is_repeated_head(key: str, plan: MergePlan, export: ExportedWeights) -> bool:
    """Whether this is a tied head that training did not change. It is compared as the embedding."""
    if export.has_own_head:
        return False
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
    return Stage("base", "same", f"In {count(len(sums), 'tensor')}, as far as their types can show.")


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
    error = np.mean([one.quantization_error for one in sums if one.want_want.any()])
    if not has_other_base:
        loss = min(_LOSS_PER_ERROR * float(error), _LARGEST_LOSS)
        share = msgspec.structs.replace(share, low=round(max(share.low - loss, 0), 3))
    stage = kept.adapter_stage(share, "By the weights", IF_LOST, IF_UNCLEAR)
    lost = [one.key for one in sums if one.has_lost_update]
    if lost and not has_other_base and share.scale > LOST_BELOW:
        detail = f"By the weights, {share.in_words()}. The update is missing from {some(lost)}."
        return Stage("adapter", "differs", detail, IF_LOST), share
    return stage, share
