"""Convert LoRA on experts between its two layouts: fused for all of a layer's experts, and per expert."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from servable_lora.artifacts import keys
from servable_lora.artifacts.base_layers import Experts
from servable_lora.artifacts.evidence import RepairKind
from servable_lora.errors import RefusalError
from servable_lora.repair import updates
from servable_lora.repair.arrays import as_float
from servable_lora.repair.editable import EditableAdapter
from servable_lora.repair.updates import Update
from servable_lora.rules import Check, Conversion, module_rules

PARTS = ("gate_proj", "down_proj", "up_proj")  # in vLLM's order
_GATE, _DOWN, _UP = range(3)  # positions in PARTS
_ROLES = {"gate_proj": _GATE, "w1": _GATE, "down_proj": _DOWN, "w2": _DOWN, "up_proj": _UP, "w3": _UP}


def is_swapped(check: Check) -> bool:
    """Whether the input and output dimensions of the fused weights are swapped, as some versions of PEFT save them.

    The shapes always show this, because a layer's two fused weights are never both square.
    """
    fused = [(placed.size, placed.pair.weight_shape) for placed in check.layers.placements if placed.fused]
    if all(size == shape for size, shape in fused):
        return False
    return all(size == shape[::-1] for size, shape in fused)


def has_wrong_shapes(check: Check) -> bool:
    return module_rules.shape_mismatch.fires(check) and not is_swapped(check)


def convert(adapter: EditableAdapter) -> None:
    """Convert to the layout that the engine takes without a flag, with zeros where there was no LoRA."""
    check = adapter.check
    layout = check.layers.expert_layout
    on_experts = check.layers.on_experts
    if layout is None or not on_experts:
        return
    if not all(placed.in_base and placed.size for placed in on_experts):
        return

    has_wrong_layout = check.layers.has_other_expert_layout and not check.engine.accepts_both_expert_layouts
    is_needed = has_wrong_layout or is_swapped(check) or Conversion.FILL_EXPERTS in check.judgement.conversions
    if not is_needed or has_wrong_shapes(check):
        return

    replaced = {placed.pair.module for placed in check.layers.placements if placed.experts}
    if layout.fused:
        updates.pack(adapter, with_layout(adapter, None), replaced)
        adapter.record(RepairKind.EXPERT_LAYOUT, "Wrote LoRA weights for all experts, fused.")
    else:
        updates.pack(adapter, with_layout(adapter, layout.parts), replaced)
        adapter.record(RepairKind.EXPERT_LAYOUT, "Wrote LoRA weights for all experts, per expert.")


def with_layout(adapter: EditableAdapter, parts: Sequence[str] | None) -> dict[str, Update]:
    """Return the updates to the experts, with a module for each expert and each of `parts`, or fused if it is None."""
    check = adapter.check
    swapped = is_swapped(check)
    updates_by_layer: dict[str, dict[str, Update]] = defaultdict(dict)
    experts_by_layer: dict[str, Experts] = {}
    for placed in check.layers.placements:
        if not placed.experts:
            continue
        module = placed.pair.module
        update = updates.unpack(adapter, [placed.pair])[module]
        if swapped:
            update = Update(update.b.transpose(0, 2, 1), update.a.transpose(0, 2, 1), update.scale)
        layer = keys.expert_layer(module) or ""
        updates_by_layer[layer][check.layers.full_name(module)] = update
        experts_by_layer[layer] = placed.experts

    interleaved = check.base is not None and check.base.architecture == "GptOssForCausalLM"
    has_usual_parts = parts is None or len(parts) == 3
    result: dict[str, Update] = {}
    for layer, group in updates_by_layer.items():
        experts = experts_by_layer[layer]
        if experts.shape is None or not has_usual_parts:
            raise RefusalError("These experts lack the usual gate, up and down projections.", "Merge it with PEFT.")

        gate, down, up = _projections(group, experts, interleaved)
        if parts is None:
            result[f"{layer}.base_layer"] = _joined(gate, up, interleaved)
            result[layer] = down
            continue
        for part, update in zip(parts, (gate, down, up), strict=True):
            for number in range(experts.count):
                one_expert = np.s_[number : number + 1]
                result[f"{layer}.{number}.{part}"] = update._replace(a=update.a[one_expert], b=update.b[one_expert])
    return result


def _projections(group: dict[str, Update], experts: Experts, interleaved: bool) -> list[Update]:
    """Return the updates to a layer's gate, down and up projections, each for all of the layer's experts."""
    assert experts.shape is not None
    hidden, inner = experts.shape
    scale = next((update.scale for update in group.values() if update.scale), 1.0)
    rank = max(update.rank for update in group.values())
    dtype = next(iter(group.values())).a.dtype
    has_one_scale = all(update.scale == scale for update in group.values())
    has_one_dtype = all(update.a.dtype == update.b.dtype == dtype for update in group.values())
    if not (has_one_scale and has_one_dtype):
        dtype = np.dtype(np.float32)

    projections = []
    for outputs, inputs in [(inner, hidden), (hidden, inner), (inner, hidden)]:
        a = np.zeros((experts.count, rank, inputs), dtype)
        b = np.zeros((experts.count, outputs, rank), dtype)
        projections.append(Update(a, b, scale))

    for module, update in group.items():
        chosen_experts, rows_by_role = _destination(module, inner, interleaved)
        for role, rows in rows_by_role.items():
            projections[role].a[chosen_experts, : update.rank] = update.a
            projections[role].b[chosen_experts, :, : update.rank] = update.scaled_b(scale)[:, rows]
    return projections


def _destination(module: str, inner: int, interleaved: bool) -> tuple[slice, dict[int, slice]]:
    """Return the experts that a module updates, and the rows of its B that belong to each projection."""
    everything = np.s_[:]
    single_expert = keys.split_expert(module)
    if single_expert:
        _, number, part = single_expert
        if part not in _ROLES:
            raise RefusalError(f"{module} is not a gate, up or down projection.", "Merge it with PEFT.")
        return np.s_[number : number + 1], {_ROLES[part]: everything}

    if not module.endswith("base_layer"):
        return everything, {_DOWN: everything}
    if interleaved:
        return everything, {_GATE: np.s_[::2], _UP: np.s_[1::2]}
    return everything, {_GATE: np.s_[:inner], _UP: np.s_[inner:]}


def _joined(gate: Update, up: Update, interleaved: bool) -> Update:
    """Return one update for the fused gate and up projections. It has twice the rank unless they share their A."""
    if np.array_equal(as_float(gate.a), as_float(up.a)):
        a = gate.a
        gate_b = gate.b
        up_b = up.b
    else:
        a = np.concatenate([gate.a, up.a], axis=1)
        zeros = np.zeros_like(gate.b)
        gate_b = np.concatenate([gate.b, zeros], axis=2)
        up_b = np.concatenate([zeros, up.b], axis=2)

    b = np.stack([gate_b, up_b], axis=2 if interleaved else 1)
    return Update(a, b.reshape(len(b), -1, b.shape[3]), gate.scale)
