"""Find the layer of the base model that each of an adapter's modules reaches in the engine."""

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
    """The size of the base model's weight. For experts, it is the size of one expert's weight."""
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
        """The name of each of the base model's layers in its checkpoint, by its name in the engine."""
        if not self.base:
            return {}
        return {self.served_name(module): module for module in self.base.modules}

    @cached_property
    def base_experts(self) -> dict[str, Experts]:
        if not self.base:
            return {}
        return {self.served_name(layer): experts for layer, experts in self.base.experts.items()}

    @cached_property
    def placements(self) -> list[Placement]:
        """The placements of the pairs that are two matrices. Other rules account for the rest."""
        return [self.place(pair) for pair in self.adapter.pairs if pair.is_matrices]

    @cached_property
    def _modules(self) -> set[str]:
        return {pair.module for pair in self.adapter.pairs}

    def full_name(self, module: str) -> str:
        config = self.adapter.config
        if config and config.target_parameters:
            return config.full_name(module, self._modules)
        return module

    def place(self, pair: LoraPair) -> Placement:
        name = self.served_name(self.full_name(pair.module))
        support = self._support(pair, name)
        experts = self.base_experts.get(keys.expert_layer(name) or "")

        size: Size = None
        if experts:
            in_base = experts.holds(name)
            size = experts.weight_shape(name)
        else:
            in_base = name in self.base_modules
            if self.base and in_base:
                size = self.base.modules[self.base_modules[name]]

        is_zero = pair.keys in self.adapter.zero_pairs
        return Placement(pair, name, support, in_base, size, experts, is_zero)

    def _support(self, pair: LoraPair, served_name: str) -> LayerSupport | None:
        if not (self.layout and self.base):
            return None

        support = self.layout.support(served_name, tied=self.base.tied_embeddings)
        if pair.embedding and support == "embedding" and not self.layout.knows_embedding_scale:
            return None
        return support

    def nonzero(self, support: LayerSupport) -> list[Placement]:
        return [placed for placed in self.placements if placed.support == support and not placed.zero]

    @cached_property
    def on_experts(self) -> list[Placement]:
        return [placed for placed in self.placements if placed.support == "experts"]

    @cached_property
    def has_fused_experts(self) -> bool:
        return any(placed.fused for placed in self.on_experts)

    @cached_property
    def has_other_expert_layout(self) -> bool:
        """Whether some LoRA on experts is not in the layout that the engine takes by default."""
        default = self.expert_layout
        return default is not None and any(placed.fused != default.fused for placed in self.on_experts)

    def expected_rank(self, placed: Placement) -> int:
        """Return the rows that lora_A should have: the config's rank, or for fused experts that many for each one."""
        rank = self.adapter.lora.rank(placed.pair.module)
        if not placed.fused:
            return rank
        if placed.experts:
            return rank * placed.experts.count

        expert_count = max(1, placed.pair.a.shape[0] // rank)
        return rank * expert_count

    @cached_property
    def wrong_ranks(self) -> list[Placement]:
        return [placed for placed in self.placements if not self._has_expected_rank(placed)]

    def _has_expected_rank(self, placed: Placement) -> bool:
        return placed.pair.a.shape[0] == placed.pair.b.shape[1] == self.expected_rank(placed)
