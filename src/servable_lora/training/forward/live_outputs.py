"""Run the live model on one row, and describe how it computes."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import LoraLayer

from servable_lora.artifacts import keys
from servable_lora.training import live_model
from servable_lora.training.forward import outputs
from servable_lora.training.forward.job import LiveOutputs, LiveSettings, Quantization
from servable_lora.training.forward.outputs import Outputs, distance
from servable_lora.training.live_passes import LivePasses
from servable_lora.training.upstream import LoraModel

STRONG = 1.0
"""The effect to which the adapter is amplified, in nats."""
_FACTORS = (8.0, 64.0)
"""The limits for one amplification. In 16 bits, a small effect looks larger than it is."""
_AMPLIFICATIONS = 2
_LIBRARIES = ("torch.", "peft.", "bitsandbytes.", "deepspeed.", "accelerate.")


class LiveRunner:
    """Under sharding, every rank must make the same calls."""

    def __init__(self, passes: LivePasses, model: LoraModel, adapter: str, ids: Sequence[int]) -> None:
        self._passes = passes
        self._model = model
        self._adapter = adapter
        self._ids = ids
        self._layer_dtypes: set[torch.dtype] = set()

    @property
    def in_32_bits(self) -> bool:
        """Whether the LoRA layers were seen to compute in float32."""
        return self._layer_dtypes == {torch.float32}

    def run(self, gain: float, like: Outputs | None = None) -> Outputs:
        with self._passes.running(), contextlib.ExitStack() as stack:
            stack.enter_context(outputs.amplified(self._model, self._adapter, gain))
            states = stack.enter_context(outputs.keeping_states(self._model))
            for layer in live_model.lora_layers(self._model, self._adapter).values():
                stack.enter_context(layer.register_forward_hook(self._note_dtype))

            ids = torch.tensor([self._ids], device=self._passes.device)
            with torch.no_grad():
                logits = self._passes.model(input_ids=ids, use_cache=False).logits[0]
            return outputs.outputs_of(logits[outputs.compared_positions(len(self._ids))], self._ids, states, like)

    def run_amplified(self, base: Outputs) -> LiveOutputs:
        """Run the model with its adapter, and again with a stronger one until its effect stands out from rounding."""
        unchanged = LiveOutputs(self.run(1.0, base), 1.0, base)
        found = unchanged
        for _ in range(_AMPLIFICATIONS):
            effect = self._passes.agreed(distance(found.adapted, base))
            if not effect < STRONG / 2:
                break
            gain = found.gain * float(np.clip(STRONG / max(effect, 1e-9), *_FACTORS))
            found = LiveOutputs(self.run(gain, base), gain, base)

        # Code of the user's own may ignore the scale, and float16 may overflow.
        change = distance(found.adapted, unchanged.adapted)
        if change == 0 or not math.isfinite(change):
            return unchanged
        return found

    def _note_dtype(self, _layer: object, _inputs: object, output: object) -> None:
        if isinstance(output, torch.Tensor):
            self._layer_dtypes.add(output.dtype)


def library_class(model: LoraModel) -> str | None:
    """Return the name of transformers' class for the model, or None if its code comes from elsewhere."""
    for cls in type(live_model.network(model)).__mro__:
        if cls.__module__.startswith("transformers_modules."):
            return None
        if cls.__module__.startswith("transformers.models."):
            return cls.__name__
    return None


def settings_of(model: LoraModel, *, in_32_bits: bool) -> LiveSettings:
    network = live_model.network(model)
    experts = [module for path, module in network.named_modules() if path.endswith(".experts")]
    quantized = _quantized_layers(model)
    return LiveSettings(
        model_class=library_class(model) or "",
        has_experts=bool(experts),
        has_fused_experts=any(not isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict) for module in experts),
        in_16_bits=not in_32_bits,
        is_quantized=bool(quantized),
        has_rounded_buffers=any(buffer.is_floating_point() and buffer.itemsize == 2 for buffer in network.buffers()),
        quantized=quantized,
    )


def _quantized_layers(model: LoraModel) -> dict[str, Quantization]:
    layers = {}
    for path, module in model.named_modules():
        name = keys.without_prefix(keys.without_wrappers(path)).removesuffix(".base_layer") + ".weight"
        if not type(module).__module__.startswith("bitsandbytes."):
            continue
        state = getattr(module, "quant_state", None) or getattr(module.weight, "quant_state", None)
        if state:
            dtype = str(state.dtype).removeprefix("torch.")
            layers[name] = Quantization(state.quant_type, state.blocksize, state.nested, dtype)
        else:
            layers[name] = Quantization("int8")
    return layers


def adapter_state(model: LoraModel) -> object | None:
    """Return a value that changes when the LoRA layers compute in another way, whatever their weights.

    Return None if they run code of the user's own, which may change its behaviour at any time.
    """
    state = []
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            if any(_has_own_code(module) for module in layer.modules()):
                return None
            state.append((dict(layer.scaling), list(layer.active_adapters), layer.merged, layer.disable_adapters))
    return state


def _has_own_code(module: torch.nn.Module) -> bool:
    functions: list[Callable[..., Any]] = [module.forward]
    functions += module._forward_hooks.values()
    functions += module._forward_pre_hooks.values()
    for function in functions:
        plain = getattr(function, "func", function)
        defined_in = getattr(plain, "__globals__", {}).get("__name__", "")
        if not defined_in.startswith(_LIBRARIES):
            return True
    return False
