"""Converting LoRA on experts between its two layouts: fused for all of a layer's experts, and per expert."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from servable_lora.artifacts import keys
from servable_lora.artifacts.base_layers import Experts
from servable_lora.errors import RefusalError
from servable_lora.repair import updates
from servable_lora.repair.arrays import as_float
from servable_lora.repair.editable import EditableAdapter
from servable_lora.repair.updates import Update
from servable_lora.rules import CheckInput, Conversion, Target, module_rules
from servable_lora.rules.judging import conversions_for

PARTS = ("gate_proj", "down_proj", "up_proj")  # in vLLM's order
_ROLES = {"gate_proj": 0, "w1": 0, "down_proj": 1, "w2": 1, "up_proj": 2, "w3": 2}


def is_swapped(check: CheckInput[Target]) -> bool:
    """Some versions of PEFT swap a fused weight's input and output dimensions. A layer's two are never both square."""
    fused = [(each.size, each.pair.weight_shape) for each in check.layers.placements if each.fused]
    return any(size != shape for size, shape in fused) and all(size == shape[::-1] for size, shape in fused)


def has_wrong_shapes(check: CheckInput[Target]) -> bool:
    return module_rules.shape_mismatch.fires(check) and not is_swapped(check)


def convert(adapter: EditableAdapter) -> None:
    """To the layout that the engine takes without a flag, with zeros where there was no LoRA."""
    check = adapter.check
    layout, placed = check.layers.expert_layout, check.layers.on_experts
    if layout is None or not placed or not all(each.in_base and each.size for each in placed):
        return
    other_layout = check.layers.has_other_expert_layout and not check.target.accepts_both_expert_layouts
    needed = other_layout or is_swapped(check) or Conversion.FILL_EXPERTS in conversions_for(check)
    if needed and not has_wrong_shapes(check):
        replaced = {each.pair.module for each in check.layers.placements if each.experts}
        updates.pack(adapter, with_layout(adapter, None if layout.fused else layout.parts), replaced)
        adapter.record(
            "expert-layout", f"Wrote LoRA weights for all experts, {'fused' if layout.fused else 'per expert'}."
        )


def with_layout(adapter: EditableAdapter, parts: Sequence[str] | None) -> dict[str, Update]:
    """The updates to the experts, with one module for each expert and each of these `parts`, or else fused."""
    check = adapter.check
    layers: dict[str, dict[str, Update]] = defaultdict(dict)
    result: dict[str, Update] = {}
    sizes, swapped = {}, is_swapped(check)
    for placed in (each for each in check.layers.placements if each.experts):
        (update,), layer = updates.unpack(adapter, [placed.pair]).values(), keys.expert_layer(placed.pair.module) or ""
        if swapped:
            update = Update(update.b.transpose(0, 2, 1), update.a.transpose(0, 2, 1), update.scale)
        layers[layer][check.layers.full_name(placed.pair.module)], sizes[layer] = update, placed.experts
    interleaved = check.base is not None and check.base.architecture == "GptOssForCausalLM"
    for layer, group in layers.items():
        experts = sizes[layer]
        if experts is None or experts.shape is None or (parts is not None and len(parts) != 3):
            raise RefusalError("These experts lack the usual gate, up and down projections.", "Merge it with PEFT.")
        gate, down, up = _projections(group, experts, interleaved)
        if parts is None:
            result |= {f"{layer}.base_layer": _joined(gate, up, interleaved), layer: down}
            continue
        for part, update in zip(parts, (gate, down, up), strict=True):
            result |= {
                f"{layer}.{n}.{part}": update._replace(a=update.a[n : n + 1], b=update.b[n : n + 1])
                for n in range(experts.count)
            }
    return result


def _projections(group: dict[str, Update], experts: Experts, interleaved: bool) -> list[Update]:
    """A layer's gate, down and up, each for all of its experts."""
    assert experts.shape is not None
    (hidden, inner), scale = experts.shape, next((update.scale for update in group.values() if update.scale), 1.0)
    rank = max(update.rank for update in group.values())
    dtype = next(iter(group.values())).a.dtype
    if any(update.scale != scale or update.a.dtype != dtype or update.b.dtype != dtype for update in group.values()):
        dtype = np.dtype(np.float32)
    whole = [
        Update(np.zeros((experts.count, rank, inputs), dtype), np.zeros((experts.count, outputs, rank), dtype), scale)
        for outputs, inputs in [(inner, hidden), (hidden, inner), (inner, hidden)]
    ]
    halves = (np.s_[::2], np.s_[1::2]) if interleaved else (np.s_[:inner], np.s_[inner:])
    which: slice
    targets: list[tuple[int, slice]]
    for module, update in group.items():
        if single := keys.split_expert(module):
            if single[2] not in _ROLES:
                raise RefusalError(f"{module} is not a gate, up or down projection.", "Merge it with PEFT.")
            which, targets = np.s_[single[1] : single[1] + 1], [(_ROLES[single[2]], np.s_[:])]
        else:
            is_down = not module.endswith("base_layer")
            which, targets = np.s_[:], [(1, np.s_[:])] if is_down else [(0, halves[0]), (2, halves[1])]
        for role, rows in targets:
            whole[role].a[which, : update.rank] = update.a
            whole[role].b[which, :, : update.rank] = update.scaled_b(scale)[:, rows]
    return whole


def _joined(gate: Update, up: Update, interleaved: bool) -> Update:
    """Where gate and up do not share their A, this takes twice the rank."""
    a, gate_b, up_b = gate.a, gate.b, up.b
    if not np.array_equal(as_float(gate.a), as_float(up.a)):
        a, zeros = np.concatenate([gate.a, up.a], 1), np.zeros_like(gate.b)
        gate_b, up_b = np.concatenate([gate.b, zeros], 2), np.concatenate([zeros, up.b], 2)
    b = np.stack([gate_b, up_b], 2 if interleaved else 1)
    return Update(a, b.reshape(len(b), -1, b.shape[3]), gate.scale)
