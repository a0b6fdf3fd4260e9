"""Join an adapter with the earlier ones that were merged into its base model.

`s1 * B1 @ A1 + s2 * B2 @ A2` is `[s1 * B1, s2 * B2] @ [A1; A2]`, which is LoRA with the sum of their ranks.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from servable_lora.artifacts import fingerprint, keys
from servable_lora.artifacts.base_lookup import read_starts
from servable_lora.artifacts.evidence import Probe, RepairKind
from servable_lora.artifacts.fingerprint import VALUES, Fingerprint, WeightComparison
from servable_lora.artifacts.lora_config import changes_base
from servable_lora.errors import RefusalError
from servable_lora.repair import updates
from servable_lora.repair.arrays import Array, LazyArray, as_float
from servable_lora.repair.base_weights import USE_TRAINED_BASE
from servable_lora.repair.convert import convert, has_whole_weights
from servable_lora.repair.editable import EditableAdapter
from servable_lora.repair.updates import Update
from servable_lora.rules import Check, tensor_rules
from servable_lora.text import count

_MERGE_FIRST = "Merge the earlier adapter with `servable-lora fix --merge`, and pass the result with --base."
_NAME_ALL = "Name each adapter that was merged before training, and the base model of the first."


def join(adapter: EditableAdapter, earlier: Sequence[EditableAdapter], initial: Mapping[str, LazyArray] | None) -> None:
    """Add the updates of the `earlier` adapters, which must have been converted already, to `adapter`."""
    if not earlier:
        return

    adapter.found = confirm(adapter.found, earlier)
    if changes_base(adapter.check.facts.init) and initial is None:
        raise RefusalError(
            f"The {adapter.check.facts.init} initialization was computed from the merged weights.",
            "Pass the adapter as it was before the first step with --initial-adapter.",
        )
    convert(adapter, initial)
    if not has_whole_weights(adapter):
        raise RefusalError("The files do not hold the model that was trained.", "Solve the other errors first.")

    all_adapters = [adapter, *earlier]
    layer_maps = [member.check.layers for member in all_adapters]
    expert_layouts = {layers.has_fused_experts for layers in layer_maps if layers.on_experts}
    if len(expert_layouts) > 1:
        raise RefusalError("The adapters store LoRA on experts in different layouts.", _MERGE_FIRST)

    module_names: dict[str, str] = {}
    parts: dict[str, list[Update]] = defaultdict(list)
    for member in all_adapters:
        for module, update in updates.unpack(member, member.check.adapter.pairs).items():
            served_name = member.check.layers.served_name(module)
            module_names.setdefault(served_name, module)  # the first adapter that has this layer names it
            parts[served_name].append(update)

    _drop_merged_copies(adapter, earlier)
    scale = adapter.check.config.scale() or 1.0
    joined = {module_names[served_name]: _joined(group, scale) for served_name, group in parts.items()}
    updates.pack(adapter, joined)

    result = f"Joined it with {count(len(earlier), 'earlier adapter')}, into one of rank {adapter.fields['r']}."
    if adapter.source.facts.base_weights:
        adapter.record(RepairKind.STACK, f"{result} They explain the base weights of training.")
    else:
        adapter.record(RepairKind.STACK, f"{result} No manifest confirms them.")


def _joined(parts: Sequence[Update], scale: float) -> Update:
    a = np.concatenate([as_float(part.a) for part in parts], axis=1)
    b = np.concatenate([as_float(part.scaled_b(scale)) for part in parts], axis=2)
    return Update(a, b, scale, parts[0].embedding)


def _drop_merged_copies(adapter: EditableAdapter, earlier: Sequence[EditableAdapter]) -> None:
    """Remove the saved copies of layers that an earlier adapter changed. Refuse such a layer if it was trained in full.

    A full weight that was saved with the adapter has the earlier update in it already.
    """
    changed = {placed.served_name for previous in earlier for placed in previous.check.layers.placements}
    layers = adapter.check.layers

    kept = {}
    for key, array in adapter.tensors.items():
        copied_module = keys.copied_module(key) or ""
        if layers.served_name(copied_module) not in changed:
            kept[key] = array
    adapter.tensors = kept

    for key in adapter.tensors:
        module = keys.short(key).partition(".token_adapter")[0]
        if layers.served_name(module) in changed:
            raise RefusalError(f"{keys.short(key)} was trained in full, on top of an earlier adapter.", _MERGE_FIRST)


def confirm(checks: Sequence[Check], earlier: Sequence[EditableAdapter]) -> list[Check]:
    """Return one adapter's checks with the original base model in its record of training.

    Raise `RefusalError` unless that model and the `earlier` adapters give the weights that were trained on.
    """
    check = checks[0]
    if check.base is None:
        raise RefusalError("Joining adapters needs their base model.", USE_TRAINED_BASE)
    for previous in earlier:
        _check_plain(previous)
    first_comparison = earlier[0].source.facts.base_weights
    if first_comparison and first_comparison.differing:
        raise RefusalError("The first adapter was not trained on this base model.", _NAME_ALL)

    stored = read_starts(check.base, check.facts.fingerprint, from_hub=True)
    comparison = None
    if stored:
        _check_values(check, earlier, stored)
        comparison = WeightComparison(len(stored))
    elif check.facts.fingerprint:
        raise RefusalError("The base model's weights are needed to confirm the earlier adapters.", "Download them.")

    hashes: list[str] = []
    for previous in earlier:
        if previous.source.facts.training:
            hashes += previous.source.facts.training.merged_adapters
        hashes.append(weights_sha256(previous.source))
    training = check.facts.training
    if training:
        training = msgspec.structs.replace(training, merged_adapters=tuple(hashes))

    facts = dataclasses.replace(
        check.facts,
        fingerprint={key: fingerprint.encode(values) for key, values in stored.items()},
        base_weights=comparison,
        training=training,
        probe=on_original_base(check.facts.probe, check.facts.fingerprint, earlier),
    )
    return [each.with_facts(facts).with_evidence(dataclasses.replace(each.evidence, equals_base={})) for each in checks]


def weights_sha256(check: Check) -> str:
    digest = check.adapter.files.get(check.adapter.weights_file or "")
    return digest.sha256 if digest else ""


def on_original_base(probe: Probe | None, trained_on: Fingerprint, earlier: Sequence[EditableAdapter]) -> Probe | None:
    """Return the probe with the original base model's output, or None if the two probes cannot be combined.

    With its adapter off, training saw only the merged model. The first adapter's probe has the original model's output.
    """
    first = earlier[0].source.facts.probe
    if not (probe and first):
        return None
    if (probe.token_ids, probe.dtype, probe.task) != (first.token_ids, first.dtype, first.task):
        return None
    if probe.dtype == "float32" and fingerprint.is_in_16_bits(fingerprint.decode(b"".join(trained_on.values()))):
        return None  # the merge was rounded, which the base model's log-probabilities would not show as noise
    return msgspec.structs.replace(probe, base=first.base, gain=1.0, amplified=None)


def _check_plain(adapter: EditableAdapter) -> None:
    check = adapter.check
    obstacles = [*check.config.variants, *check.config.unknown_fields]
    if check.facts.init == "loftq":
        obstacles.append("loftq")
    obstacles += [keys.short(key) for key in adapter.tensors if not keys.split_lora_key(key)]
    if check.base and check.base.tied_embeddings:  # merging changes both layers, and LoRA only one
        for pair in check.adapter.pairs:
            if pair.embedding or pair.module.endswith("lm_head"):
                obstacles.append(f"the tied {pair.module}")
    if obstacles:
        raise RefusalError(
            f"{check.folder.name} cannot be joined as plain LoRA, because of {obstacles[0]}.", _MERGE_FIRST
        )

    if not has_whole_weights(adapter) or tensor_rules.unsaved_weights.fires(check):
        raise RefusalError(f"The weights of {check.folder.name} are not complete.", "Run `servable-lora verify` on it.")


def _check_values(check: Check, earlier: Sequence[EditableAdapter], stored: Mapping[str, Array]) -> None:
    """Refuse unless the `stored` base weights plus the earlier updates match the fingerprint from training."""
    changes = _first_row_changes(earlier)
    has_expert_lora = any(placed.experts for previous in earlier for placed in previous.check.layers.placements)

    seen = 0.0
    expected = 0.0
    for key, stored_values in stored.items():
        if has_expert_lora and keys.is_expert(key):
            continue
        live = fingerprint.decode(check.facts.fingerprint[key])[: len(stored_values)]
        base = stored_values[: len(live)].astype(np.float32)
        change = sum((values[: len(live)] for values, _ in changes[key]), start=0 * base)
        size = sum((bound[: len(live)] for _, bound in changes[key]), start=0 * base)

        rounding = 1e-5
        if fingerprint.is_in_16_bits(live):
            rounding = 2.0**-7 * (len(earlier) + 1)
        tolerance = rounding * np.abs(base) + 2.0**-6 * size + 2.0**-24
        if not (np.abs(live - base - change) <= tolerance).all():
            raise RefusalError(
                f"The base model with the earlier adapters does not have the {keys.short(key)} of training.", _NAME_ALL
            )
        seen += float((live - base) @ change)
        expected += float(change @ change)

    if expected and not 0.5 <= seen / expected <= 1.5:
        raise RefusalError(
            f"The base weights of training hold {seen / expected:.0%} of the earlier adapters' update. They were not "
            "merged, or merging rounded the update away.",
            f"{_NAME_ALL} If rounding is the cause: {_MERGE_FIRST}",
        )


def _first_row_changes(earlier: Sequence[EditableAdapter]) -> defaultdict[str, list[tuple[Array, Array]]]:
    """Return what each earlier adapter adds to the first values of each base weight, and a bound on its magnitude."""
    changes: defaultdict[str, list[tuple[Array, Array]]] = defaultdict(list)
    for previous in earlier:
        layers = previous.check.layers
        for placed in layers.placements:
            if not placed.in_base or placed.experts:
                continue
            key = f"{layers.base_modules[placed.served_name]}.weight"
            (update,) = updates.unpack(previous, [placed.pair]).values()
            a = as_float(update.a[0])
            b = as_float(update.b[0])
            if update.embedding or previous.fields.get("fan_in_fan_out"):
                row = a[:, 0] * update.scale
                columns = b.T[:, :VALUES]
            else:
                row = b[0] * update.scale
                columns = a[:, :VALUES]
            changes[key].append((row @ columns, np.abs(row) @ np.abs(columns)))
    return changes
