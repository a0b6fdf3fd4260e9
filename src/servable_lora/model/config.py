"""`adapter_config.json`."""

import codecs
import json
import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from servable_lora.errors import ReadError
from servable_lora.model.weights import LFS_POINTER

CONFIG_FILE = "adapter_config.json"

Rank = Annotated[int, msgspec.Meta(gt=0)]
T = TypeVar("T")


class NotLoraError(ReadError):
    """The config is sound, but for another method or library."""


class LoraConfig(msgspec.Struct, frozen=True):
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
        return _match(self.rank_pattern, module, self.r)

    def scale(self, module: str | None = None) -> float:
        """The factor on a module's update. Without a module, the factor that ignores the patterns."""
        rank = self.r if module is None else self.rank(module)
        alpha = self.lora_alpha if module is None else _match(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


# PEFT switches a variant on through a field named `use_*` or `*_config`, or through one of these. Going by the name
# means that a variant newer than this code is noticed too.
_SWITCHES = re.compile(r"use_.+|.+_config|lora_bias|alora_invocation_tokens|layer_replication|trainable_token_indices")
_HARMLESS = {"use_rslora", "runtime_config", "megatron_config"}
_INIT_SETTINGS = {"eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"}


def decode_config(raw: bytes) -> LoraConfig:
    """Read the file's bytes as strictly as vLLM does."""
    if raw.startswith(LFS_POINTER):
        raise ReadError(f"{CONFIG_FILE} is a Git LFS pointer, not the file itself (run `git lfs pull`)")
    if raw.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ReadError(f"{CONFIG_FILE} starts with a byte-order mark (save it as plain UTF-8)")
    try:
        fields = json.loads(raw.decode())
    except (ValueError, RecursionError) as error:
        raise ReadError(f"{CONFIG_FILE} is not valid JSON ({error})") from error
    if not isinstance(fields, dict):
        raise ReadError(f"{CONFIG_FILE} does not hold a JSON object")
    return parse_config(fields)


def parse_config(fields: Mapping[str, Any]) -> LoraConfig:
    if (method := fields.get("peft_type") or "LORA") != "LORA":
        raise NotLoraError(f"This is a PEFT adapter of type {method}, not LoRA")
    variants = {name for name, value in fields.items() if value and _SWITCHES.fullmatch(name)}
    try:
        config = msgspec.convert({**fields, "variants": sorted(variants - _HARMLESS - _INIT_SETTINGS)}, LoraConfig)
        for key in [*(config.rank_pattern or ()), *(config.alpha_pattern or ())]:
            _pattern(key)
        if not all(map(math.isfinite, [config.r, config.lora_alpha, *(config.alpha_pattern or {}).values()])):
            raise ValueError("an alpha is not a finite number")
    except (msgspec.ValidationError, re.error, ValueError, OverflowError) as error:
        raise ReadError(f"{CONFIG_FILE} is not a valid PEFT LoRA config ({error})") from error
    return config


def _pattern(key: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({key})$")  # as in PEFT's `get_pattern_key`


def _match(patterns: Mapping[str, T] | None, module: str, default: T) -> T:
    return next((value for key, value in (patterns or {}).items() if _pattern(key).match(module)), default)
