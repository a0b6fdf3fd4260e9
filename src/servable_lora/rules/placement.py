"""Which layer of the base model each of an adapter's modules reaches in the engine."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from servable_lora.artifacts import keys
from servable_lora.artifacts.adapter import Adapter, LoraPair
from servable_lora.artifacts.base_layers import Experts, Size
from servable_lora.artifacts.base_model import BaseModel
from servable_lora.artifacts.layout import ExpertLayout, LayerSupport, Layout


class Placement(NamedTuple):
    """Where the engine puts one module's LoRA weights."""

    pair: LoraPair
    served_name: str
    support: LayerSupport | None
    in_base: bool
    size: Size
    """Of the base model's weight. For experts, of one expert's."""
    experts: Experts | None
    """The base model's experts in that layer, if the module is on experts."""
    zero: bool

    @property
    def fused(self) -> bool:
        return keys.fused_experts(self.served_name) is not None


@dataclass(frozen=True)
class LayerMap:
    adapter: Adapter
    base: BaseModel | None
    layout: Layout | None
    """None if the engine's handling of this architecture is not known."""

    @property
    def expert_layout(self) -> ExpertLayout | None:
        return self.layout.experts if self.layout else None

    def served_name(self, module: str) -> str:
        return self.layout.served_name(module) if self.layout else module

    @cached_property
    def base_modules(self) -> dict[str, str]:
        """The base model's layers: each one's name in its checkpoint, by its name in the engine."""
        return {self.served_name(module): module for module in (self.base.modules if self.base else ())}

    @cached_property
    def base_experts(self) -> dict[str, Experts]:
        return {self.served_name(layer): found for layer, found in (self.base.experts.items() if self.base else ())}

    @cached_property
    def placements(self) -> list[Placement]:
        """Of the pairs that are two matrices. Other rules account for the rest."""
        return [self.place(pair) for pair in self.adapter.pairs if pair.is_matrices]

    @cached_property
    def _modules(self) -> set[str]:
        return {pair.module for pair in self.adapter.pairs}

    def full_name(self, module: str) -> str:
        config = self.adapter.config
        return config.full_name(module, self._modules) if config and config.target_parameters else module

    def place(self, pair: LoraPair) -> Placement:
        name, base, layout = self.served_name(self.full_name(pair.module)), self.base, self.layout
        support = layout.support(name, tied=base.tied_embeddings) if layout and base else None
        if pair.embedding and support == "embedding" and layout and not layout.knows_embedding_scale:
            support = None
        size: Size
        if experts := self.base_experts.get(keys.expert_layer(name) or ""):
            in_base, size = experts.holds(name), experts.weight_shape(name)
        else:
            in_base = name in self.base_modules
            size = base.modules[self.base_modules[name]] if base and in_base else None
        return Placement(pair, name, support, in_base, size, experts, pair.keys in self.adapter.zero_pairs)

    def nonzero(self, support: LayerSupport) -> list[Placement]:
        return [each for each in self.placements if each.support == support and not each.zero]

    @cached_property
    def on_experts(self) -> list[Placement]:
        return [each for each in self.placements if each.support == "experts"]

    @cached_property
    def has_fused_experts(self) -> bool:
        return any(each.fused for each in self.on_experts)

    @cached_property
    def has_other_expert_layout(self) -> bool:
        """Whether some LoRA on experts is not in the layout that the engine takes by default."""
        default = self.expert_layout
        return default is not None and any(each.fused != default.fused for each in self.on_experts)

    def expected_rank(self, placed: Placement) -> int:
        """The rows that the config asks of lora_A: the rank, and for fused experts that many for each expert."""
        rank = self.adapter.lora.rank(placed.pair.module)
        if not placed.fused:
            return rank
        return rank * (placed.experts.count if placed.experts else max(1, placed.pair.a.shape[0] // rank))

    @cached_property
    def wrong_ranks(self) -> list[Placement]:
        return [p for p in self.placements if not p.pair.a.shape[0] == p.pair.b.shape[1] == self.expected_rank(p)]
