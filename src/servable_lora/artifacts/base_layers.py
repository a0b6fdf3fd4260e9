"""A model's layers, worked out from the names, types and shapes of its tensors."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import msgspec

from servable_lora.artifacts import keys
from servable_lora.formats.scanning import Tensor
from servable_lora.formats.stored import StoredTensor

Stored = Tensor | StoredTensor
Shape = tuple[int, int]
Size = Shape | int | None
"""A weight's shape. Where quantization hides that, the number of its values, or nothing."""

_BYTES = {"U8": 1, "I8": 1, "BF16": 2, "F16": 2, "F32": 4}


class Experts(msgspec.Struct, frozen=True):
    """The experts of one layer."""

    count: int
    shape: Shape | None
    """Of one expert's down projection: the hidden size, and the expert's own."""

    def holds(self, module: str) -> bool:
        expert = keys.split_expert(module)
        return expert is None or expert[1] < self.count

    def weight_shape(self, module: str) -> Shape | None:
        """The shape that a pair of this name updates in each expert."""
        if self.shape is None:
            return None
        hidden, inner = self.shape
        part = (keys.fused_experts(module) or module.rpartition("."))[-1]
        if part in keys.DOWN_PROJECTIONS:
            return hidden, inner
        return 2 * inner if part == "gate_up_proj" else inner, hidden


def find_layers(
    tensors: Mapping[str, Stored], quantization: Mapping[str, Any]
) -> tuple[dict[str, Size], dict[str, Experts]]:
    """The linear and embedding layers, and apart from them the experts. `quantization` is the config's section."""
    owners: dict[str, dict[str, Stored]] = defaultdict(dict)
    for key, tensor in tensors.items():
        module, _, leaf = key.replace(".weight.absmax", ".absmax").rpartition(".")
        owners[module][leaf] = tensor
    modules, experts = {}, {}
    for module, parts in sorted(owners.items()):
        if keys.fused_experts(module):
            experts[module] = _fused(parts)
        elif expert := keys.split_expert(module):
            layer, number, part = expert
            known = experts.get(layer, Experts(0, None))
            size = _size(parts, quantization) if part in keys.DOWN_PROJECTIONS else None
            experts[layer] = Experts(max(known.count, number + 1), size if isinstance(size, tuple) else known.shape)
        elif any(len(parts[leaf].shape) == 2 for leaf in ("weight", "qweight", "weight_packed") if leaf in parts):
            modules[module] = _size(parts, quantization)
    return modules, {layer: found for layer, found in experts.items() if found.count}


def _size(parts: Mapping[str, Stored], quantization: Mapping[str, Any]) -> Size:
    try:
        if "qweight" in parts:
            return _gptq_or_awq(parts)
        if "weight_packed" in parts:
            return _compressed(parts["weight_packed"], quantization)
        weight = parts["weight"]
        rows, columns = weight.shape
        if "absmax" in parts:  # bitsandbytes: a column of bytes, each with two values
            return 2 * rows * columns * _BYTES[weight.dtype]
        if weight.dtype == "U8" and "weight_scale_2" in parts:  # ModelOpt's NVFP4
            return rows, 2 * columns
        is_plain = weight.dtype in ("BF16", "F16", "F32", "F64") or weight.dtype.startswith("F8")
        is_int8 = weight.dtype == "I8" and ("SCB" in parts or quantization.get("format") == "int-quantized")
        return (rows, columns) if is_plain or is_int8 else None
    except (KeyError, ValueError, IndexError, TypeError, AttributeError, ZeroDivisionError):
        return None


def _gptq_or_awq(parts: Mapping[str, Stored]) -> Shape | None:
    """GPTQ packs the inputs into 32-bit words, and AWQ the outputs. Both pack the zero points along the outputs."""
    rows, columns = parts["qweight"].shape
    (groups, outputs), (zero_groups, zero_words) = parts["scales"].shape, parts["qzeros"].shape
    if groups != zero_groups:
        return None
    if columns == outputs:
        return outputs, parts["g_idx"].shape[0] if "g_idx" in parts else rows * outputs // zero_words
    return (outputs, rows) if columns == zero_words else None


def _compressed(packed: Stored, quantization: Mapping[str, Any]) -> Shape | None:
    rows, columns = packed.shape
    if packed.dtype == "U8":  # 4-bit floats
        return rows, 2 * columns
    (bits,) = {group["weights"]["num_bits"] for group in quantization["config_groups"].values()}
    return (rows, columns * 32 // bits) if bits in (2, 4, 8) else None


def _fused(parts: Mapping[str, Stored]) -> Experts:
    """Models store the two axes in either order, but gate and up together are twice as wide as down."""
    axes = {}
    for name in ("gate_up_proj", "down_proj"):
        if name in parts and len(parts[name].shape) == 3:
            axes[name] = parts[name].shape
        elif (blocks := parts.get(f"{name}_blocks")) and len(blocks.shape) == 4:  # MXFP4
            axes[name] = (*blocks.shape[:2], 2 * math.prod(blocks.shape[2:]))
    if len(axes) < 2:
        return Experts(0, None)
    gate_up, down = axes.values()
    inner = sum(gate_up) - sum(down)
    return Experts(down[0], (sum(down[1:]) - inner, inner) if inner in down[1:] else None)
