"""Run the conversions, each after those that it depends on. Both `fix` and the callback use this."""

from collections.abc import Mapping

import numpy as np

from servable_lora.artifacts.evidence import RepairKind
from servable_lora.errors import RefusalError
from servable_lora.repair import experts, inits, names, other_tools, targets, tokens, updates
from servable_lora.repair.arrays import LazyArray, as_float
from servable_lora.repair.base_weights import BaseWeights, drop_copies, drop_zero_pairs
from servable_lora.repair.editable import EditableAdapter
from servable_lora.rules import Conversion, module_rules, tensor_rules
from servable_lora.text import count, some

_DAMAGE = (
    tensor_rules.erased_tensor,
    tensor_rules.empty_tensor,
    tensor_rules.flat_tensor,
    tensor_rules.unpaired_tensor,
    tensor_rules.non_finite,
)


def has_whole_weights(adapter: EditableAdapter) -> bool:
    """Whether the files determine the update. If the config's rank differs from the tensors', the scale is unknown."""
    check = adapter.check
    all_matrices = len(check.layers.placements) == len(check.adapter.pairs) > 0
    if not all_matrices or check.layers.wrong_ranks:
        return False
    return not any(rule.fires(check) for rule in _DAMAGE)


def refuse_lost_modules(adapter: EditableAdapter) -> None:
    """Refuse an adapter that has lost modules.

    A repair makes the config name only the modules that are there, which would hide the loss.
    """
    lost = module_rules.lost_modules(adapter.check, names.moves(adapter.check))
    if not lost:
        return

    remedy = "Use a complete save, or pass a checkpoint with --shards. Or list the modules that it has in the config."
    if isinstance(lost, list):
        raise RefusalError(f"The config targets {some(lost)}, for which the file has no tensors.", remedy)
    raise RefusalError(f"{lost}.", remedy)


def convert(adapter: EditableAdapter, initial: Mapping[str, LazyArray] | None) -> None:
    """Make it servable as an adapter on each engine in turn, as far as that can be done exactly."""
    try:
        for turn in range(len(adapter.found)):
            adapter.turn = turn
            _convert(adapter, initial)
    finally:
        adapter.turn = 0


def _convert(adapter: EditableAdapter, initial: Mapping[str, LazyArray] | None) -> None:
    base_weights = BaseWeights(adapter.source)
    targets.tidy_files(adapter)
    _note_portable_tokenizer(adapter)
    names.clean(adapter)
    other_tools.split_experts(adapter)
    drop_copies(adapter, base_weights)
    if not has_whole_weights(adapter):
        return

    refuse_lost_modules(adapter)
    if adapter.check.config.variants and Conversion.TOKEN_LORA in adapter.check.judgement.conversions:
        tokens.convert(adapter, base_weights)
    if adapter.check.config.variants:
        return

    inits.convert(adapter, base_weights, initial)
    names.relocate(adapter)
    drop_zero_pairs(adapter)
    experts.convert(adapter)
    if Conversion.FOLD_SCALES in adapter.check.judgement.conversions:
        updates.pack(adapter, {})
        adapter.record(
            RepairKind.FOLD_SCALES, f"Gave all modules rank {adapter.fields['r']}, and rescaled lora_B to match."
        )
    targets.fill_projections(adapter)
    targets.list_targets(adapter)
    _rebalance(adapter)


def _note_portable_tokenizer(adapter: EditableAdapter) -> None:
    """Count on the tokenizer's config being rewritten, which `fix` does as it copies that file."""
    if Conversion.PORTABLE_TOKENIZER not in adapter.check.judgement.conversions:
        return
    adapter.found = [
        check.with_prompts(check.evidence.prompts._replace(tokenizer_needs_transformers_5=False))
        for check in adapter.found
    ]
    adapter.record(RepairKind.PORTABLE_TOKENIZER, "Wrote tokenizer_config.json so that transformers 4 loads it too.")


def _rebalance(adapter: EditableAdapter) -> None:
    """Move a power of two, which loses no bits, from the larger of lora_A and lora_B to the smaller."""
    current = adapter.check.adapter
    too_large = set(current.beyond_float16)
    moved = 0
    for pair in current.pairs:
        if too_large.isdisjoint(pair.keys):
            continue
        scale = abs(current.lora.scale(pair.module))
        if not (pair.a.max_abs and pair.b.max_abs and scale):
            continue
        ratio = pair.b.max_abs * max(1.0, scale) / pair.a.max_abs
        shift = round(np.log2(ratio) / 2)
        if not shift:
            continue

        for key, power in zip(pair.keys, (shift, -shift), strict=True):
            shifted = np.ldexp(as_float(adapter.tensors[key].load()), power)
            adapter.tensors |= {key: LazyArray.of(shifted)}
        moved += 1

    if moved:
        adapter.record(
            RepairKind.REBALANCE, f"Rescaled lora_A and lora_B in {count(moved, 'module')} to fit in float16."
        )
