"""How one version of an engine names an architecture's layers, and which of them it applies LoRA to."""

import re
from functools import cached_property
from typing import Literal

import msgspec

from servable_lora.artifacts import keys

LayerSupport = Literal["applied", "embedding", "tower", "experts", "ignored", "rejected"]
"""What the engine does with LoRA on a layer. For `embedding`, `tower` and `experts`, that can depend on a flag.

A tower is a vision or audio encoder, or its connector to the language model.
"""


class ExpertLayout(msgspec.Struct, frozen=True):
    modules: list[str]
    fused: bool = False
    """Whether by default the engine takes one lora_A and lora_B for all of a layer's experts together."""
    parts: list[str] = []
    """One expert's projections. Empty if no flag makes the engine take LoRA weights for each expert."""


class Layout(msgspec.Struct, frozen=True, dict=True):
    """An architecture's layers, as the engine names them, with `*` for a layer's number."""

    modules: dict[LayerSupport, list[str]]
    renames: list[tuple[str, str, int]] = []
    """The pattern, replacement and count of each `re.sub` that the engine applies to a key."""
    packed: dict[str, list[str]] = {}
    """The layers that the engine joins into one, by the last part of their names."""
    when_tied: dict[str, LayerSupport | None] = {}
    """What changes if the base model ties its output layer to its embedding."""
    text_prefix: str | None = None
    """Where a multimodal model keeps its language model, in versions that look there for text-only names."""
    experts: ExpertLayout | None = None
    pooling: bool = False
    """Whether the model gives vectors or scores, and no text."""
    forward_pass: bool = False
    """Whether a forward pass through the engine's kernels backs this record, and not only its loader."""
    knows_embedding_scale: bool = True
    """False where the model may scale its embeddings, and the engine would not scale their LoRA."""

    def served_name(self, module: str) -> str:
        """Return the engine's name for a module of an adapter or a checkpoint, whether or not that layer exists."""
        name = module
        if self.renames:
            key = f"{module}.lora_A.weight"
            for pattern, replacement, count in self._renames:
                key = pattern.sub(replacement, key, count)
            name = key.removesuffix(".lora_A.weight")
        if self.text_prefix is None and not self.pooling:
            return name

        # vllm/lora/model_manager.py, `_get_lora_layer_weights`. It looks for text-only names from 0.33.
        candidates = [name]
        if self.pooling:
            candidates.append(f"model.{name}")
        if self.text_prefix:
            candidates += [self.text_prefix + name, self.text_prefix + name.removeprefix("model.")]

        for candidate in candidates:
            if self.support(candidate):
                return candidate
        return name

    def served_base_name(self, module: str) -> str:
        """Return the same for a module in the base model's files."""
        return self.served_name(module)

    def support(self, served_name: str, *, tied: bool = False) -> LayerSupport | None:
        expert_layer = keys.expert_layer(served_name)
        if expert_layer:
            if self.experts and keys.any_layer(expert_layer) in self.experts.modules:
                return "experts"
            return None

        name = keys.any_layer(served_name)
        if tied and name in self.when_tied:
            return self.when_tied[name]
        return self._supports.get(name)

    def as_pooling(self) -> "Layout":
        """Return the same model without its output layer, as the engine builds it to classify or embed."""
        modules = {}
        for support, names in self.modules.items():
            modules[support] = [name for name in names if not name.endswith("lm_head")]
        tied = {name: support for name, support in self.when_tied.items() if not name.endswith("lm_head")}
        return msgspec.structs.replace(self, modules=modules, when_tied=tied, pooling=True, forward_pass=False)

    @cached_property
    def _supports(self) -> dict[str, LayerSupport]:
        return {name: support for support, names in self.modules.items() for name in names}

    @cached_property
    def _renames(self) -> list[tuple[re.Pattern[str], str, int]]:
        return [(re.compile(pattern), replacement, count) for pattern, replacement, count in self.renames]
