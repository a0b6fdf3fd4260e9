"""Noticing that frozen base weights change during training.

TRL 0.x merges and unmerges the adapter for each generation with vLLM, and in 16 bits each round leaves a rounding
error in the base weights. ReLoRA and similar methods merge for good. The server has the original weights either way.
"""

from typing import Any

import torch
from peft.tuners.lora import LoraLayer

from servable_lora.training.upstream import LoraModel

_LAYERS, _VALUES = 16, 4096
_NOTICEABLE = 1e-5  # float32 rounding stays below this


class BaseSample:
    """The first values that this rank holds of a few adapted layers. It does not communicate."""

    def __init__(self, model: LoraModel) -> None:
        layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
        weights = (
            (layer, getattr(layer.get_base_layer(), "weight", None)) for layer in layers[:: len(layers) // _LAYERS + 1]
        )
        self._samples = [
            (layer, weight, _first_values(weight))
            for layer, weight in weights
            if isinstance(weight, torch.nn.Parameter)
            and weight.is_floating_point()
            and not (weight.requires_grad or weight.is_meta)
        ]

    @property
    def in_16_bits(self) -> bool:
        return any(weight.element_size() <= 2 for _, weight, _ in self._samples)

    def drift(self) -> float | None:
        """The change since training began, relative to the size of the weights. None if there is none to see."""
        change = size = 0.0
        for layer, weight, (form, then) in self._samples:
            form_now, now = _first_values(weight)
            if form_now == form and not layer.merged:
                change, size = change + float((now - then).square().sum()), size + float(then.square().sum())
        return float(f"{drift:.2g}") if size and _NOTICEABLE < (drift := (change / size) ** 0.5) < 1e9 else None


def _first_values(weight: Any) -> tuple[object, torch.Tensor]:
    """Values can be compared only while the tensor has the same type, and is sharded in the same way."""
    local = getattr(weight, "ds_tensor", weight).detach()
    local = local.to_local() if hasattr(local, "to_local") else local
    return (local.dtype, local.shape), local.reshape(-1)[:_VALUES].to("cpu", torch.float32, copy=True)
