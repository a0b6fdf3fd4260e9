"""An adapter's config, as read from `adapter_config.json`."""

import math
import re
from collections.abc import Container, Mapping
from functools import cached_property
from typing import Annotated, Any

import msgspec

from servable_lora.artifacts import keys
from servable_lora.artifacts.patterns import Patterns
from servable_lora.errors import ReadError

CONFIG_FILE = "adapter_config.json"

Rank = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]


class NotLoraError(ReadError):
    """The config is sound, but for another method or library."""


class MlxError(NotLoraError):
    """The config is mlx-lm's."""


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
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None
    target_parameters: list[str] | None = None
    variants: tuple[str, ...] = ()
    """The other fields that switch on a variant of LoRA, such as `use_dora`."""
    unknown_fields: tuple[str, ...] = ()
    """Those that are set, and that no known release of PEFT has."""

    @cached_property
    def has_patterns(self) -> bool:
        """Whether some modules may have a rank or an alpha of their own."""
        return bool(self.rank_pattern or self.alpha_pattern)

    def rank(self, module: str) -> int:
        if not self.rank_pattern:
            return self.r
        return self._ranks.get(self._pattern_name(module), self.r)

    @property
    def max_rank(self) -> int:
        return max([self.r, *(self.rank_pattern or {}).values()])

    def scale(self, module: str | None = None) -> float:
        """Return the factor on a module's update. Without a module, the rank and alpha patterns are ignored."""
        rank = self.r
        alpha = self.lora_alpha
        if module is not None:
            rank = self.rank(module)
            if self.alpha_pattern:
                alpha = self._alphas.get(self._pattern_name(module), alpha)

        if self.use_rslora:
            return alpha / math.sqrt(rank)
        return alpha / rank

    def full_name(self, module: str, others: Container[str] = ()) -> str:
        """Return the name that a module would have if both projections of its experts had LoRA.

        PEFT names LoRA on the experts' `gate_up_proj` `experts.base_layer`, but only `experts` if `down_proj` has none.
        A module keeps its name if the longer one is among `others`.
        """
        inner = f"{module}.base_layer"
        if self._targets_only_gate_up and module.endswith(".experts") and inner not in others:
            return inner
        return module

    @cached_property
    def _targets_only_gate_up(self) -> bool:
        parameters = {target.rpartition(".")[2] for target in self.target_parameters or ()}
        return "gate_up_proj" in parameters and "down_proj" not in parameters

    def _pattern_name(self, module: str) -> str:
        fused = keys.fused_experts(self.full_name(module))
        if fused is None:
            return module
        layer, parameter = fused
        return f"{layer}.{parameter}"

    @cached_property
    def _ranks(self) -> Patterns[int]:
        return Patterns(self.rank_pattern)

    @cached_property
    def _alphas(self) -> Patterns[float]:
        return Patterns(self.alpha_pattern)


MERGEABLE_VARIANTS = ("use_dora", "lora_bias", "trainable_token_indices")
"""The variants of LoRA that `fix --merge` implements."""


PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora")
"""The values of `init_lora_weights` that leave the base model's weights alone."""


def changes_base(init: object) -> bool:
    """Whether this `init_lora_weights` moves a part of the base model's weights into the adapter."""
    return isinstance(init, str) and init.lower().startswith(("pissa", "olora", "corda", "astra", "lora_ga"))


# Every field of PEFT's `LoraConfig` is a field of ours, a variant or irrelevant. A test holds these lists to that.
VARIANT_FIELDS = {
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "alora_invocation_tokens",
    "layer_replication",
    "trainable_token_indices",
    "arrow_config",
    "kasa_config",
    "velora_config",
    "monteclora_config",
    "enable_lora",  # PEFT 0.2
}
IRRELEVANT_FIELDS = {
    "peft_type",
    "peft_version",
    "auto_mapping",
    "inference_mode",
    "runtime_config",
    "lora_dropout",
    "megatron_config",
    "megatron_core",
    "qalora_group_size",
    "merge_weights",
    # With these, the tensors are the same, or show the effect.
    "fan_in_fan_out",
    "ensure_weight_tying",
    # For these, see `init_lora_weights`.
    "eva_config",
    "corda_config",
    "astra_config",
    "lora_ga_config",
    "loftq_config",
    # These are ms-swift's settings for training.
    "lora_dtype",
    "lorap_lr_ratio",
    "lorap_emb_lr",
}
_LIKE_A_VARIANT = re.compile(r"use_.+|.+_config")  # as PEFT names them, so that a new one is not converted either


def parse_config(fields: Mapping[str, Any]) -> LoraConfig:
    if is_mlx(fields):
        raise MlxError("This is an MLX adapter")
    other_kind = _other_kind(fields)
    if other_kind:
        raise NotLoraError(other_kind)

    values = {**fields, **_variants_and_unknown_fields(fields)}
    rank = fields.get("r")
    if isinstance(rank, float) and rank.is_integer():  # vLLM only divides by it
        values["r"] = int(rank)

    try:
        config = msgspec.convert(values, LoraConfig)
        alphas = [config.lora_alpha, *(config.alpha_pattern or {}).values()]
        if not all(math.isfinite(alpha) for alpha in alphas):
            raise ValueError("an alpha is not a finite number")
        config.scale("")  # compiles the patterns
    except (msgspec.ValidationError, re.error, ValueError, OverflowError, RecursionError) as error:
        raise ReadError(f"{CONFIG_FILE} is not a valid PEFT LoRA config ({error})") from error
    return config


def _variants_and_unknown_fields(fields: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the two fields of `LoraConfig` that are not in the file, and that name its other fields."""
    own = set(LoraConfig.__struct_fields__) - {"variants", "unknown_fields"}
    given = {name for name, value in fields.items() if value or type(value) in (int, float)}
    others = given - own - IRRELEVANT_FIELDS
    switches = {name for name in others if name in VARIANT_FIELDS or _LIKE_A_VARIANT.fullmatch(name)}
    return {
        "variants": sorted(name for name in switches if fields[name]),
        "unknown_fields": sorted(others - switches),
    }


def is_mlx(fields: Mapping[str, Any]) -> bool:
    has_mlx_field = bool(fields.keys() & {"lora_parameters", "lora_layers", "fine_tune_type"})
    return has_mlx_field and "lora_alpha" not in fields


def _other_kind(fields: Mapping[str, Any]) -> str | None:
    method = fields.get("peft_type") or "LORA"  # which vLLM does not read, so its spelling does not matter
    if not isinstance(method, str) or method.strip().upper() != "LORA":
        return f"This is a PEFT adapter of type {method}"
    if fields.keys() & {"peft_type", "r", "lora_alpha", "target_modules"}:
        return None
    if "config" in fields and fields.keys() & {"model_name", "model_class"}:
        return "This is an AdapterHub adapter"
    return f"{CONFIG_FILE} has none of PEFT's fields, so it comes from another tool"
