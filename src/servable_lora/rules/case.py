"""Everything that the rules look at."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from servable_lora.model import keys
from servable_lora.model.adapter import Adapter, Pair
from servable_lora.model.base import BaseModel
from servable_lora.model.config import LoraConfig, changes_base
from servable_lora.model.evidence import Probe, Repair, SmokeResult
from servable_lora.model.layers import Experts, Size
from servable_lora.model.prompt import Prompt, PromptNeed, prompt_needs
from servable_lora.model.training import Training
from servable_lora.model.weights import Digest, Tensor
from servable_lora.target.command import Needs
from servable_lora.target.facts import Architecture, ExpertLayout, Fate, Layout
from servable_lora.target.server import Target

FLOAT16_MAX = 65504.0


class Placement(NamedTuple):
    """Where vLLM puts a pair."""

    pair: Pair
    served_name: str
    fate: Fate | None
    in_base: bool
    size: Size
    """Of the base's weight. For experts, of one expert's."""
    experts: Experts | None
    """The base's experts in that layer, if the pair is on experts."""
    zero: bool

    @property
    def fused(self) -> bool:
        return keys.fused_experts(self.served_name) is not None


@dataclass(frozen=True)
class Case:
    adapter: Adapter
    target: Target
    base: BaseModel | None = None
    base_error: str | None = None
    base_is_adapter: bool = False
    true_copies: Mapping[str, bool] = field(default_factory=dict)
    """Whether each saved embedding copy equals the base's. Absent where the base's weights are not at hand."""
    blank_stop_token: str | None = None
    """The stop token, if the base's embedding of it is zero."""
    training: Training | None = None
    prompt: Prompt | None = None
    probe: Probe | None = None
    smoke: SmokeResult | None = None
    repairs: tuple[Repair, ...] = ()
    refusal: tuple[str, str] | None = None
    """Why a repair was not made, and what to do in its place."""
    recorded_files: Mapping[str, Digest] | None = None
    manifest_error: str | None = None

    @property
    def config(self) -> LoraConfig:
        assert self.adapter.config is not None, "only the file rules run on an adapter whose config could not be read"
        return self.adapter.config

    @property
    def is_merged(self) -> bool:
        """Whether this is the whole model that `fix --merge` wrote."""
        return any(repair.name == "merge" for repair in self.repairs)

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        return self.adapter.tensors or {}

    @cached_property
    def pairs(self) -> list[Pair]:
        """The pairs that are two matrices. Other rules account for the rest."""
        return [pair for pair in self.adapter.pairs if pair.is_matrices]

    @property
    def init(self) -> str | None:
        """How the adapter was initialised. Training's record wins: editing the config does not restore the base."""
        if self.adapter.is_pissa_helper and self.config.init_lora_weights is True:
            return "pissa or pissa_niter"
        trained = self.training.init_lora_weights if self.training else None
        init = trained if changes_base(trained) or trained == "loftq" else self.config.init_lora_weights
        return init.lower() if isinstance(init, str) else None

    def is_zero(self, pair: Pair) -> bool:
        return pair.a.peak == 0 or pair.b.peak == 0 or self.config.scale(pair.module) == 0

    @cached_property
    def architecture(self) -> Architecture | None:
        return self.target.architecture(self.base.architecture if self.base else None)

    @property
    def layout(self) -> Layout | None:
        return self.architecture.layout if self.architecture else None

    @property
    def expert_layout(self) -> ExpertLayout | None:
        return self.layout.experts if self.layout else None

    def served_name(self, module: str) -> str:
        return self.layout.served_name(module) if self.layout else module

    @cached_property
    def base_modules(self) -> dict[str, str]:
        """The base's layers: each one's name in its checkpoint, by served name."""
        return {self.served_name(module): module for module in (self.base.modules if self.base else ())}

    @cached_property
    def base_experts(self) -> dict[str, Experts]:
        return {self.served_name(layer): found for layer, found in (self.base.experts.items() if self.base else ())}

    @cached_property
    def placements(self) -> list[Placement]:
        return [self.place(pair) for pair in self.pairs]

    def place(self, pair: Pair) -> Placement:
        name, base = self.served_name(pair.module), self.base
        fate = self.layout.fate(name, tied=base.tied_embeddings) if self.layout and base else None
        if pair.embedding and fate == "embedding" and self.architecture and self.architecture.transformers_backend:
            fate = fate if self.target.scales_embedding_updates else None  # the record does not say if it has a scale
        size: Size
        if experts := self.base_experts.get(keys.expert_layer(name) or ""):
            in_base, size = experts.holds(name), experts.weight_shape(name)
        else:
            in_base = name in self.base_modules
            size = base.modules[self.base_modules[name]] if base and in_base else None
        return Placement(pair, name, fate, in_base, size, experts, self.is_zero(pair))

    def rows_of_a(self, placed: Placement) -> int:
        """What the config says: its rank, and for a fused pair that many for each expert."""
        rank = self.config.rank(placed.pair.module)
        if not placed.fused:
            return rank
        return rank * (placed.experts.count if placed.experts else max(1, placed.pair.a.shape[0] // rank))

    def has_its_rank(self, placed: Placement) -> bool:
        return placed.pair.a.shape[0] == placed.pair.b.shape[1] == self.rows_of_a(placed)

    def placed(self, fate: Fate) -> list[Placement]:
        """The pairs with this fate that change the model."""
        return [each for each in self.placements if each.fate == fate and not each.zero]

    @cached_property
    def beyond_float16(self) -> list[str]:
        """The factors that overflow if the server runs in float16. vLLM multiplies B by the scale as it loads."""
        return [
            key
            for pair in self.pairs
            for key, peak, scale in [
                (pair.keys[0], pair.a.peak, 1.0),
                (pair.keys[1], pair.b.peak, max(1.0, abs(self.config.scale(pair.module)))),
            ]
            if peak and peak * scale > FLOAT16_MAX
        ]

    @cached_property
    def prompt_needs(self) -> tuple[PromptNeed, ...]:
        return prompt_needs(self.prompt, self.adapter.tokenizer, self.base)

    @cached_property
    def needs(self) -> Needs:
        layouts = {each.fused for each in self.placements if each.fate == "experts"}
        default = self.expert_layout
        in_bfloat16 = self.base is not None and self.base.dtype == "bfloat16"
        return Needs(
            rank=max([self.config.r, *(self.config.rank_pattern or {}).values()]),
            embedding_flag=bool(self.placed("embedding")) and self.target.embeddings_need_flag,
            tower_flag=bool(self.placed("tower")),
            mixed_experts=default is not None and (not default.fused) in layouts,
            fused_experts=True in layouts,
            bfloat16=bool(self.beyond_float16) and not in_bfloat16,
            prompt=self.prompt_needs,
        )


def keys_of(pairs: Iterable[Pair]) -> list[str]:
    return [key for pair in pairs for key in pair.keys]
