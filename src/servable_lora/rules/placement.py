"""Find the layer of the base model that each of an adapter's modules reaches in the engine."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import msgspec

from servable_lora.artifacts import keys
from servable_lora.artifacts.adapter import Adapter, LoraPair
from servable_lora.artifacts.base_layers import Experts, Size
from servable_lora.artifacts.base_model import BaseModel
from servable_lora.artifacts.layout import ExpertLayout, LayerSupport, Layout


class Placement(msgspec.Struct, frozen=True, gc=False):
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
    expert_layer: str | None = None
    """The `experts` module that it belongs to, in either layout."""
    fused: bool = False
    """Whether the pair is for all experts of that layer together."""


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
        if not self.layout:
            return {module: module for module in self.base.modules}
        return {self.layout.served_base_name(module): module for module in self.base.modules}

    @cached_property
    def base_experts(self) -> dict[str, Experts]:
        if not self.base:
            return {}
        return {self.served_name(layer): experts for layer, experts in self.base.experts.items()}

    @cached_property
    def placements(self) -> list[Placement]:
        """The placements of the pairs that are two matrices. Other rules account for the rest."""
        placements = []
        first_experts: dict[tuple[str, str], Placement] = {}
        for pair in self.adapter.matrix_pairs:
            name = self.served_name(self.full_name(pair.module))
            expert = keys.split_expert(name)
            if expert is None or expert[2] == "experts":
                placements.append(self._place(pair, name))
                continue

            # A layer can have hundreds of experts, whose placements differ only in the number.
            layer, number, part = expert
            if (layer, part) not in first_experts:
                first_experts[layer, part] = self._place(pair, name)
            first = first_experts[layer, part]
            if first.experts is None:
                placements.append(self._place(pair, name))
                continue
            in_base = number < first.experts.count
            is_zero = pair.keys in self.adapter.zero_pairs
            placements.append(Placement(pair, name, first.support, in_base, first.size, first.experts, is_zero, layer))
        return placements

    @cached_property
    def _modules(self) -> set[str]:
        return {pair.module for pair in self.adapter.pairs}

    def full_name(self, module: str) -> str:
        config = self.adapter.config
        if config and config.target_parameters:
            return config.full_name(module, self._modules)
        return module

    def place(self, pair: LoraPair) -> Placement:
        return self._place(pair, self.served_name(self.full_name(pair.module)))

    def _place(self, pair: LoraPair, name: str) -> Placement:
        support = self._support(pair, name)
        expert_layer = keys.expert_layer(name)
        experts = self.base_experts.get(expert_layer or "")

        size: Size = None
        if experts:
            in_base = experts.holds(name)
            size = experts.weight_shape(name)
        else:
            in_base = name in self.base_modules
            if self.base and in_base:
                size = self.base.modules[self.base_modules[name]]

        is_zero = pair.keys in self.adapter.zero_pairs
        is_fused = keys.fused_experts(name) is not None
        return Placement(pair, name, support, in_base, size, experts, is_zero, expert_layer, is_fused)

    def _support(self, pair: LoraPair, served_name: str) -> LayerSupport | None:
        if not (self.layout and self.base):
            return None

        support = self.layout.support(served_name, tied=self.base.tied_embeddings)
        if pair.embedding and support == "embedding" and not self.layout.knows_embedding_scale:
            return None
        return support

    @cached_property
    def _by_support(self) -> dict[LayerSupport | None, list[Placement]]:
        groups = defaultdict(list)
        for placed in self.placements:
            groups[placed.support].append(placed)
        return dict(groups)

    def with_support(self, support: LayerSupport) -> list[Placement]:
        return self._by_support.get(support, [])

    def nonzero(self, support: LayerSupport) -> list[Placement]:
        return [placed for placed in self.with_support(support) if not placed.zero]

    @property
    def on_experts(self) -> list[Placement]:
        return self.with_support("experts")

    @cached_property
    def by_expert_layer(self) -> dict[str, list[Placement]]:
        """`on_experts`, grouped by their layer."""
        groups = defaultdict(list)
        for placed in self.on_experts:
            groups[placed.expert_layer or ""].append(placed)
        return dict(groups)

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
        wrong = []
        for placed in self.placements:
            if not placed.pair.a.shape[0] == placed.pair.b.shape[1] == self.expected_rank(placed):
                wrong.append(placed)
        return wrong
