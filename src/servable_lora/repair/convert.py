"""The conversions, in the order in which they depend on each other. `fix` and the callback both run them."""

from collections.abc import Mapping

import numpy as np

from servable_lora.repair import experts, inits, names, updates
from servable_lora.repair.arrays import Array, precise
from servable_lora.repair.draft import Draft
from servable_lora.repair.originals import Originals, drop_copies, drop_idle_pairs
from servable_lora.text import count

CONVERTIBLE = {"needs-conversion", "expert-layout", "partial-experts", "expert-scale", "old-version"}
"""The rules whose findings a conversion answers, unless the adapter is of a variant of LoRA."""
MAY_BE_CONVERTIBLE = CONVERTIBLE | {
    "unmatched-module",
    "ignored-module",
    "shape-mismatch",
    "extra-tensor",
    "missing-flag",
}

_UNSOUND = {"empty-tensor", "flat-tensor", "unpaired-tensor", "non-finite", "no-tensors", "no-lora-tensors"}


def is_sound(draft: Draft) -> bool:
    """Whether the files say what the update is. Where the config's rank is not the tensors', its scale is unknown."""
    case = draft.case()
    whole = len(case.pairs) == len(case.adapter.pairs) > 0 and not draft.faults() & _UNSOUND
    return whole and all(case.has_its_rank(placed) for placed in case.placements)


def convert(draft: Draft, initial: Mapping[str, Array] | None) -> None:
    """Make the draft servable as an adapter, as far as that can be done exactly."""
    originals = Originals(draft.source)
    names.clean(draft)
    drop_copies(draft, originals)
    if not is_sound(draft) or draft.config.variants:
        return
    inits.convert(draft, originals, initial)
    names.relocate(draft)
    drop_idle_pairs(draft)
    experts.convert(draft)
    _fold_scales(draft)
    _rebalance(draft)


def _fold_scales(draft: Draft) -> None:
    config = draft.config
    has_any = config.use_rslora or config.rank_pattern or config.alpha_pattern or isinstance(config.target_modules, str)
    if has_any and draft.faults() & {"needs-conversion", "expert-scale", "old-version"}:
        updates.pack(draft, updates.unpack(draft))
        draft.did("fold-scales", f"Gave every module one rank, {draft.fields['r']}, and folded its own scale into B.")


def _rebalance(draft: Draft) -> None:
    """Move a power of two, which loses no bits, from the larger factor to the smaller."""
    case = draft.case()
    beyond = set(case.beyond_float16)
    moved = 0
    for pair in (pair for pair in case.pairs if beyond.intersection(pair.keys) and not case.is_zero(pair)):
        a, b = (precise(draft.tensors[key]) for key in pair.keys)
        assert pair.a.peak
        assert pair.b.peak
        shift = round(np.log2(pair.b.peak * max(1.0, abs(case.config.scale(pair.module))) / pair.a.peak) / 2)
        if shift:
            draft.tensors |= {pair.keys[0]: np.ldexp(a, shift), pair.keys[1]: np.ldexp(b, -shift)}
            moved += 1
    if moved:
        draft.did("rebalance", f"Evened out A and B in {count(moved, 'module')}, against overflow in float16.")
