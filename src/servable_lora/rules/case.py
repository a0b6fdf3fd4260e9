"""Everything that the rules look at."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from servable_lora.model import keys
from servable_lora.model.adapter import Adapter, Pair
from servable_lora.model.base import BaseModel
from servable_lora.model.config import LoraConfig
from servable_lora.model.prompt import Prompt
from servable_lora.model.training import Training
from servable_lora.model.weights import Digest, Tensor
from servable_lora.target.command import Needs
from servable_lora.target.facts import Architecture, Fate, Layout
from servable_lora.target.server import Target

FLOAT16_MAX = 65504.0


@dataclass(frozen=True)
class Placement:
    """Where vLLM puts a pair."""

    pair: Pair
    served_name: str
    fate: Fate | None


@dataclass(frozen=True)
class Case:
    adapter: Adapter
    target: Target
    base: BaseModel | None = None
    base_error: str | None = None
    true_copies: Mapping[str, bool] = field(default_factory=dict)
    """Whether each saved embedding copy equals the base's. Absent where the base's weights are not at hand."""
    training: Training | None = None
    prompt: Prompt | None = None
    recorded_files: Mapping[str, Digest] | None = None
    manifest_error: str | None = None

    @property
    def config(self) -> LoraConfig:
        assert self.adapter.config is not None, "only the file rules run on an adapter that could not be read"
        return self.adapter.config

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        return self.adapter.tensors or {}

    @cached_property
    def pairs(self) -> list[Pair]:
        """The pairs that are two matrices, outside a mixture's experts. Other rules account for the rest."""
        return [pair for pair in self.adapter.pairs if pair.is_matrices and not keys.is_expert(pair.module)]

    def is_zero(self, pair: Pair) -> bool:
        return pair.a.peak == 0 or pair.b.peak == 0 or self.config.scale(pair.module) == 0

    @cached_property
    def architecture(self) -> Architecture | None:
        return self.target.architecture(self.base.architecture if self.base else None)

    @property
    def layout(self) -> Layout | None:
        return self.architecture.layout if self.architecture else None

    def served_name(self, module: str) -> str:
        return self.layout.served_name(module) if self.layout else module

    @cached_property
    def placements(self) -> list[Placement]:
        names = [self.served_name(pair.module) for pair in self.pairs]
        return [
            Placement(pair, name, self.layout.fate(name) if self.layout else None)
            for pair, name in zip(self.pairs, names, strict=True)
        ]

    @cached_property
    def base_modules(self) -> dict[str, str]:
        """The base's layers: each one's name in its checkpoint, by served name."""
        return {self.served_name(module): module for module in (self.base.modules if self.base else ())}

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
    def needs(self) -> Needs:
        ranks = [self.config.r, *(self.config.rank_pattern or {}).values()]
        embeddings = any(placed.fate == "embedding" and not self.is_zero(placed.pair) for placed in self.placements)
        in_bfloat16 = self.base is not None and self.base.dtype == "bfloat16"
        return Needs(
            rank=max(ranks),
            embedding_flag=embeddings and self.target.embeddings_need_flag,
            bfloat16=bool(self.beyond_float16) and not in_bfloat16,
            prompt_flags=self.prompt.flags if self.prompt else (),
        )


def keys_of(pairs: list[Pair]) -> list[str]:
    return [key for pair in pairs for key in pair.keys]
