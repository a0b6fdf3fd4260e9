"""Joining an adapter with the earlier ones that were merged into its base model.

`s1 * B1 @ A1 + s2 * B2 @ A2` is `[s1 * B1, s2 * B2] @ [A1; A2]`, which is LoRA with the sum of their ranks.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from servable_lora.artifacts import fingerprint, keys
from servable_lora.artifacts.base_lookup import read_starts
from servable_lora.artifacts.evidence import Probe
from servable_lora.artifacts.fingerprint import VALUES, Fingerprint, WeightComparison
from servable_lora.artifacts.lora_config import changes_base
from servable_lora.engines.protocol import Check
from servable_lora.errors import RefusalError
from servable_lora.repair import updates
from servable_lora.repair.arrays import Array, LazyArray, as_float
from servable_lora.repair.base_weights import USE_TRAINED_BASE
from servable_lora.repair.convert import convert, has_whole_weights
from servable_lora.repair.editable import EditableAdapter
from servable_lora.repair.updates import Update
from servable_lora.rules import tensor_rules
from servable_lora.text import count

_MERGE_FIRST = "Merge the earlier adapter with `servable-lora fix --merge`, and pass the result with --base."
_NAME_ALL = "Name each adapter that was merged before training, and the base model of the first."


def join(adapter: EditableAdapter, earlier: Sequence[EditableAdapter], initial: Mapping[str, LazyArray] | None) -> None:
    """`earlier` have been converted already."""
    if not earlier:
        return
    adapter.source = confirm(adapter.source, earlier)
    if changes_base(adapter.check.init) and initial is None:
        raise RefusalError(
            f"The {adapter.check.init} initialization was computed from the merged weights.",
            "Pass the adapter as it was before the first step with --initial-adapter.",
        )
    convert(adapter, initial)
    if not has_whole_weights(adapter):
        raise RefusalError("The files do not hold the model that was trained.", "Solve the other errors first.")
    if len({each.check.layers.has_fused_experts for each in [adapter, *earlier] if each.check.layers.on_experts}) > 1:
        raise RefusalError("The adapters store LoRA on experts in different layouts.", _MERGE_FIRST)
    parts: dict[str, list[tuple[str, Update]]] = defaultdict(list)
    for each in [adapter, *earlier]:
        for module, update in updates.unpack(each, each.check.adapter.pairs).items():
            parts[each.check.layers.served_name(module)].append((module, update))
    _drop_merged_copies(adapter, earlier)
    scale = adapter.check.config.scale() or 1.0
    updates.pack(adapter, {group[0][0]: _joined([update for _, update in group], scale) for group in parts.values()})
    result = f"Joined it with {count(len(earlier), 'earlier adapter')}, into one of rank {adapter.fields['r']}."
    known = "They explain the base weights of training" if adapter.source.base_weights else "No manifest confirms them"
    adapter.record("stack", f"{result} {known}.")


def _joined(parts: Sequence[Update], scale: float) -> Update:
    a = np.concatenate([as_float(part.a) for part in parts], 1)
    return Update(a, np.concatenate([as_float(part.scaled_b(scale)) for part in parts], 2), scale, parts[0].embedding)


def _drop_merged_copies(adapter: EditableAdapter, earlier: Sequence[EditableAdapter]) -> None:
    """A full weight that was saved with the adapter has the earlier update in it already."""
    changed = {placed.served_name for each in earlier for placed in each.check.layers.placements}
    served = adapter.check.layers.served_name
    adapter.tensors = {k: v for k, v in adapter.tensors.items() if served(keys.copied_module(k) or "") not in changed}
    if twice := [key for key in adapter.tensors if served(keys.short(key).partition(".token_adapter")[0]) in changed]:
        raise RefusalError(f"{keys.short(twice[0])} was trained in full, on top of an earlier adapter.", _MERGE_FIRST)


def confirm(check: Check, earlier: Sequence[EditableAdapter]) -> Check:
    """The same adapter with the original base model as its record, if that and `earlier` give training's weights."""
    if check.base is None:
        raise RefusalError("Joining adapters needs their base model.", USE_TRAINED_BASE)
    for each in earlier:
        _check_plain(each)
    if (first := earlier[0].source.base_weights) and first.differing:
        raise RefusalError("The first adapter was not trained on this base model.", _NAME_ALL)
    stored = read_starts(check.base, check.fingerprint, from_hub=True)
    if check.fingerprint and not stored:
        raise RefusalError("The base model's weights are needed to confirm the earlier adapters.", "Download them.")
    if stored:
        _check_values(check, earlier, stored)
    hashes = [
        sha256
        for source in (each.source for each in earlier)
        for sha256 in (*(source.training.merged_adapters if source.training else ()), weights_sha256(source))
    ]
    return check.updated(
        fingerprint={key: fingerprint.encode(values) for key, values in stored.items()},
        base_weights=WeightComparison(len(stored)) if stored else None,
        training=check.training and msgspec.structs.replace(check.training, merged_adapters=tuple(hashes)),
        probe=on_original_base(check.probe, check.fingerprint, earlier),
        equals_base={},
    )


def weights_sha256(check: Check) -> str:
    found = check.adapter.files.get(check.adapter.weights_file or "")
    return found.sha256 if found else ""


def on_original_base(probe: Probe | None, trained_on: Fingerprint, earlier: Sequence[EditableAdapter]) -> Probe | None:
    """Training saw only the merged model without its adapter. The first adapter's probe has the original one."""
    first = earlier[0].source.probe
    if not (probe and first and (probe.token_ids, probe.dtype) == (first.token_ids, first.dtype)):
        return None
    if probe.task != first.task:
        return None
    if probe.dtype == "float32" and fingerprint.is_in_16_bits(fingerprint.decode(b"".join(trained_on.values()))):
        return None  # the merge was rounded, which the base model's log-probabilities would not show as noise
    return msgspec.structs.replace(probe, base=first.base, gain=1.0, amplified=None)


def _check_plain(adapter: EditableAdapter) -> None:
    check, config = adapter.check, adapter.check.config
    others = [*config.variants, *config.unknown_fields, *["loftq"] * (check.init == "loftq")]
    others += [keys.short(key) for key in adapter.tensors if not keys.split_lora_key(key)]
    if check.base and check.base.tied_embeddings:  # merging changes both layers, and LoRA only one
        others += [f"the tied {p.module}" for p in check.adapter.pairs if p.embedding or p.module.endswith("lm_head")]
    if others:
        raise RefusalError(f"{check.folder.name} cannot be joined as plain LoRA, because of {others[0]}.", _MERGE_FIRST)
    if not has_whole_weights(adapter) or tensor_rules.unsaved_weights.fires(check):
        raise RefusalError(f"The weights of {check.folder.name} are not complete.", "Run `servable-lora verify` on it.")


def _check_values(check: Check, earlier: Sequence[EditableAdapter], stored: Mapping[str, Array]) -> None:
    changes: dict[str, list[tuple[Array, Array]]] = defaultdict(list)
    for each in earlier:
        for placed in (placed for placed in each.check.layers.placements if placed.in_base and not placed.experts):
            key = f"{each.check.layers.base_modules[placed.served_name]}.weight"
            (update,) = updates.unpack(each, [placed.pair]).values()
            a, b = as_float(update.a[0]), as_float(update.b[0])
            row, columns = (a[:, 0], b.T) if update.embedding or each.fields.get("fan_in_fan_out") else (b[0], a)
            row, columns = row * update.scale, columns[:, :VALUES]
            changes[key].append((row @ columns, np.abs(row) @ np.abs(columns)))
    on_experts = any(placed.experts for each in earlier for placed in each.check.layers.placements)
    seen = expected = 0.0
    for key in (key for key in stored if not (on_experts and keys.is_expert(key))):
        live = fingerprint.decode(check.fingerprint[key])[: len(stored[key])]
        base = stored[key][: len(live)].astype(np.float32)
        change, size = (sum((each[n][: len(live)] for each in changes[key]), 0 * base) for n in (0, 1))
        rounding = 2.0**-7 * (len(earlier) + 1) if fingerprint.is_in_16_bits(live) else 1e-5
        if not (np.abs(live - base - change) <= rounding * np.abs(base) + 2.0**-6 * size + 2.0**-24).all():
            raise RefusalError(
                f"The base model with the earlier adapters does not have the {keys.short(key)} of training.", _NAME_ALL
            )
        seen, expected = seen + float((live - base) @ change), expected + float(change @ change)
    if expected and not 0.5 <= seen / expected <= 1.5:
        raise RefusalError(
            f"The base weights of training hold {seen / expected:.0%} of the earlier adapters' update. They were not "
            "merged, or merging rounded the update away.",
            f"{_NAME_ALL} If rounding is the cause: {_MERGE_FIRST}",
        )
