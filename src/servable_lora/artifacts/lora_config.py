"""`adapter_config.json`."""

import math
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any

import msgspec

from servable_lora.artifacts import keys
from servable_lora.artifacts.patterns import Patterns
from servable_lora.errors import ReadError
from servable_lora.formats.small_files import decode_object

CONFIG_FILE = "adapter_config.json"

Rank = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]


class NotLoraError(ReadError):
    """The config is sound, but for another method or library."""


class LoraConfig(msgspec.Struct, frozen=True, dict=True):
    """The fields of PEFT's `LoraConfig` that bear on serving. vLLM requires the first three."""

    r: Rank
    lora_alpha: int | float
    target_modules: list[str] | str | None
    use_rslora: bool | None = False
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, int | float] | None = None
    bias: str | None = "none"
    modules_to_save: list[str] | None = None
    init_lora_weights: bool | str | None = True
    task_type: str | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    variants: tuple[str, ...] = ()
    """The other fields that switch on a variant of LoRA, such as `use_dora`."""

    def rank(self, module: str) -> int:
        return self._ranks.get(_pattern_name(module), self.r) if self.rank_pattern else self.r

    @property
    def max_rank(self) -> int:
        return max([self.r, *(self.rank_pattern or {}).values()])

    def scale(self, module: str | None = None) -> float:
        """The factor on a module's update. Without a module, the factor that ignores the patterns."""
        rank = self.r if module is None else self.rank(module)
        alpha = self.lora_alpha
        if module is not None and self.alpha_pattern:
            alpha = self._alphas.get(_pattern_name(module), alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    @cached_property
    def _ranks(self) -> Patterns[int]:
        return Patterns(self.rank_pattern)

    @cached_property
    def _alphas(self) -> Patterns[float]:
        return Patterns(self.alpha_pattern)


MERGEABLE_VARIANTS = ("use_dora", "lora_bias", "trainable_token_indices")
"""Those that `fix --merge` implements."""


def changes_base(init: object) -> bool:
    """Whether this `init_lora_weights` moves a part of the base model's weights into the adapter."""
    return isinstance(init, str) and init.lower().startswith(("pissa", "olora", "corda", "astra", "lora_ga"))


def _pattern_name(module: str) -> str:
    return ".".join(keys.fused_experts(module) or [module])


# PEFT switches a variant on through a field named `use_*` or `*_config`, or through one of these. Going by the name
# means that a variant newer than this code is noticed too.
_SWITCHES = re.compile(
    r"use_.+|.+_config|lora_bias|alora_invocation_tokens|layer_replication|trainable_token_indices|enable_lora"
)
_HARMLESS = {"use_rslora", "runtime_config", "megatron_config"}
_INIT_SETTINGS = {"eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"}


def decode_config(raw: bytes) -> LoraConfig:
    return parse_config(decode_object(raw, CONFIG_FILE))


def parse_config(fields: Mapping[str, Any]) -> LoraConfig:
    if other := _other_kind(fields):
        raise NotLoraError(other)
    variants = {name for name, value in fields.items() if value and _SWITCHES.fullmatch(name)}
    if isinstance(rank := fields.get("r"), float) and rank.is_integer():  # vLLM only divides by it
        fields = {**fields, "r": int(rank)}
    try:
        config = msgspec.convert({**fields, "variants": sorted(variants - _HARMLESS - _INIT_SETTINGS)}, LoraConfig)
        if not all(map(math.isfinite, [config.lora_alpha, *(config.alpha_pattern or {}).values()])):
            raise ValueError("an alpha is not a finite number")
        config.scale("")  # compiles the patterns
    except (msgspec.ValidationError, re.error, ValueError, OverflowError, RecursionError) as error:
        raise ReadError(f"{CONFIG_FILE} is not a valid PEFT LoRA config ({error})") from error
    return config


def _other_kind(fields: Mapping[str, Any]) -> str | None:
    method = fields.get("peft_type") or "LORA"  # which vLLM does not read, so its spelling does not matter
    if not isinstance(method, str) or method.strip().upper() != "LORA":
        return f"This is a PEFT adapter of type {method}"
    if fields.keys() & {"peft_type", "r", "lora_alpha", "target_modules"}:
        return None
    if fields.keys() & {"lora_parameters", "lora_layers", "fine_tune_type"}:
        return "This is an MLX adapter"
    if "config" in fields and fields.keys() & {"model_name", "model_class"}:
        return "This is an AdapterHub adapter"
    return f"{CONFIG_FILE} has none of PEFT's fields, so it comes from another tool"
