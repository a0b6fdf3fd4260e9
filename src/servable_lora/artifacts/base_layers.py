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
"""A weight's shape. Where quantization hides the shape, this is the number of its values, or None."""

_BYTES = {"U8": 1, "I8": 1, "BF16": 2, "F16": 2, "F32": 4}


class Experts(msgspec.Struct, frozen=True):
    """The experts of one layer."""

    count: int
    shape: Shape | None
    """Of one expert's down projection: the hidden size, and the expert's own."""

    def holds(self, module: str) -> bool:
        expert = keys.split_expert(module)
        if expert is None:
            return True
        _, number, _ = expert
        return number < self.count

    def weight_shape(self, module: str) -> Shape | None:
        """Return the shape of the weight that a pair of this name updates in each expert."""
        if self.shape is None:
            return None
        hidden, inner = self.shape

        fused = keys.fused_experts(module)
        if fused:
            _, part = fused
        else:
            part = module.rpartition(".")[2]

        if part in keys.DOWN_PROJECTIONS:
            return hidden, inner
        if part == "gate_up_proj":
            return 2 * inner, hidden
        return inner, hidden


def find_layers(
    tensors: Mapping[str, Stored], quantization: Mapping[str, Any]
) -> tuple[dict[str, Size], dict[str, Experts]]:
    """Return the linear and embedding layers, and separately the experts.

    `quantization` is the quantization section of the model's config.
    """
    parts_by_module: dict[str, dict[str, Stored]] = defaultdict(dict)
    for key, tensor in tensors.items():
        module, _, leaf = key.replace(".weight.absmax", ".absmax").rpartition(".")
        parts_by_module[module][leaf] = tensor

    modules: dict[str, Size] = {}
    experts: dict[str, Experts] = {}
    counts: dict[str, int] = defaultdict(int)
    down_projections = defaultdict(list)
    for module in sorted(parts_by_module):
        parts = parts_by_module[module]
        expert = keys.split_expert(module)
        if expert and expert[2] != "experts":
            layer, number, part = expert
            counts[layer] = max(counts[layer], number + 1)
            if part in keys.DOWN_PROJECTIONS:
                down_projections[layer].append(parts)
        elif keys.fused_experts(module):
            experts[module] = _fused(parts)
        elif _has_matrix(parts):
            modules[module] = _size(parts, quantization)

    for layer, count in counts.items():
        fused = experts.get(layer, Experts(0, None))
        shape = _last_shape(down_projections[layer], quantization) or fused.shape
        experts[layer] = Experts(max(count, fused.count), shape)
    return modules, {layer: experts[layer] for layer in sorted(experts) if experts[layer].count}


def _last_shape(candidates: list[dict[str, Stored]], quantization: Mapping[str, Any]) -> Shape | None:
    for parts in reversed(candidates):
        size = _size(parts, quantization)
        if isinstance(size, tuple):
            return size
    return None


def _has_matrix(parts: Mapping[str, Stored]) -> bool:
    return any(len(parts[leaf].shape) == 2 for leaf in ("weight", "qweight", "weight_packed") if leaf in parts)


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
        if is_plain or is_int8:
            return rows, columns
        return None
    except (KeyError, ValueError, IndexError, TypeError, AttributeError, ZeroDivisionError):
        return None


def _gptq_or_awq(parts: Mapping[str, Stored]) -> Shape | None:
    """Return the shape of a weight that GPTQ or AWQ has quantized.

    GPTQ packs the inputs into 32-bit words, and AWQ packs the outputs. Both pack the zero points along the outputs.
    """
    rows, columns = parts["qweight"].shape
    groups, outputs = parts["scales"].shape
    zero_groups, zero_words = parts["qzeros"].shape
    if groups != zero_groups:
        return None

    if columns == outputs:  # GPTQ
        if "g_idx" in parts:
            return outputs, parts["g_idx"].shape[0]
        return outputs, rows * outputs // zero_words
    if columns == zero_words:  # AWQ
        return outputs, rows
    return None


def _compressed(packed: Stored, quantization: Mapping[str, Any]) -> Shape | None:
    rows, columns = packed.shape
    if packed.dtype == "U8":  # 4-bit floats
        return rows, 2 * columns

    (bits,) = {group["weights"]["num_bits"] for group in quantization["config_groups"].values()}
    if bits not in (2, 4, 8):
        return None
    return rows, columns * 32 // bits


def _fused(parts: Mapping[str, Stored]) -> Experts:
    """Describe a layer's experts where one tensor holds a projection for all of them.

    Models store the two axes in either order, but gate and up together are twice as wide as down.
    """
    gate_up = _fused_shape(parts, "gate_up_proj")
    down = _fused_shape(parts, "down_proj")
    if gate_up is None or down is None:
        return Experts(0, None)

    count, *down_axes = down
    inner = sum(gate_up) - sum(down)
    if inner not in down_axes:
        return Experts(count, None)
    hidden = sum(down_axes) - inner
    return Experts(count, (hidden, inner))


def _fused_shape(parts: Mapping[str, Stored], name: str) -> tuple[int, ...] | None:
    if name in parts and len(parts[name].shape) == 3:
        return parts[name].shape

    blocks = parts.get(f"{name}_blocks")
    if blocks and len(blocks.shape) == 4:  # MXFP4
        return (*blocks.shape[:2], 2 * math.prod(blocks.shape[2:]))
    return None
