"""Detect that frozen base weights change during training.

TRL 0.x merges and unmerges the adapter for each generation with vLLM, and in 16 bits each round leaves a rounding
error in the base weights. ReLoRA and similar methods merge for good. The server has the original weights either way.
"""

from typing import Any

import torch
from peft.tuners.lora import LoraLayer

from servable_lora.training.upstream import LoraModel

_LAYERS = 16
_VALUES = 4096
_NOTICEABLE = 1e-5  # float32 rounding stays below this


class BaseSample:
    """The first base weight values that this rank holds of a few adapted layers. It needs no other rank."""

    def __init__(self, model: LoraModel) -> None:
        layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
        stride = len(layers) // _LAYERS + 1

        self._samples = []
        for layer in layers[::stride]:
            weight = getattr(layer.get_base_layer(), "weight", None)
            if not isinstance(weight, torch.nn.Parameter) or not weight.is_floating_point():
                continue
            if weight.requires_grad or weight.is_meta:
                continue
            self._samples.append((layer, weight, _first_values(weight)))

    @property
    def in_16_bits(self) -> bool:
        return any(weight.element_size() <= 2 for _, weight, _ in self._samples)

    def drift(self) -> float | None:
        """Return the change since training began, relative to the size of the weights, or None if it does not show."""
        squared_change = 0.0
        squared_size = 0.0
        for layer, weight, (initial_layout, initial_values) in self._samples:
            layout, values = _first_values(weight)
            if layout == initial_layout and not layer.merged:
                squared_change += float((values - initial_values).square().sum())
                squared_size += float(initial_values.square().sum())

        if not squared_size:
            return None
        drift = (squared_change / squared_size) ** 0.5
        if _NOTICEABLE < drift < 1e9:
            return float(f"{drift:.2g}")
        return None


def _first_values(weight: Any) -> tuple[object, torch.Tensor]:
    """Return the layout (dtype and shape) of this rank's shard, and a copy of its first values.

    Values can be compared only while the tensor has the same dtype, and is sharded in the same way.
    """
    local = getattr(weight, "ds_tensor", weight).detach()
    if hasattr(local, "to_local"):
        local = local.to_local()

    layout = (local.dtype, local.shape)
    values = local.reshape(-1)[:_VALUES].to("cpu", torch.float32, copy=True)
    return layout, values
