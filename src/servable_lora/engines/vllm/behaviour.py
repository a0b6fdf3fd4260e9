"""How vLLM's handling of LoRA depends on its version. This is what its rules look at."""

import re
from dataclasses import dataclass
from functools import cached_property

import msgspec
from packaging.version import Version

from servable_lora.artifacts import keys
from servable_lora.artifacts.base_model import BaseModel
from servable_lora.artifacts.layout import Layout
from servable_lora.artifacts.prompt_record import PromptOptions
from servable_lora.artifacts.versions import VersionSource
from servable_lora.engines.command_line import Option
from servable_lora.engines.vllm import records
from servable_lora.engines.vllm.flag_classes import FlagClass
from servable_lora.engines.vllm.flags import ServerFlags
from servable_lora.rules import RuleGroup

_POOLING_CLASS = re.compile(r"(ForSequenceClassification|Model)$")


def _since(*release: int) -> "cached_property[bool]":
    """Return a property that is true for this release of vLLM and all later ones."""
    return cached_property(lambda target: (target.known or target.version).release >= release)


@dataclass(frozen=True)
class VllmTarget:
    version: Version
    source: VersionSource
    options: tuple[Option, ...] | None = None
    """The given server's flags, or None if a server will be started with the flags that the adapter needs."""
    is_cpu_build: bool = False
    """Whether this vLLM is known to be a CPU build."""
    rule_groups: tuple[RuleGroup, ...] = ()
    name = "vLLM"

    # Each comment names the place in vLLM's source that shows it.
    reads_rope_parameters = _since(0, 12)  # in --hf-overrides (transformers_utils/config.py)
    splits_fused_experts = _since(0, 14)  # in PEFT's order (lora/model_manager.py, `_stack_moe_lora_weights`)
    loads_in_place = _since(0, 15)  # `load_inplace` (entrypoints/openai/models/serving.py)
    allows_larger_vocabulary = _since(0, 17)  # where lm_head gets LoRA (lora/layers/logits_processor.py)
    targets_packed_parts = _since(0, 20)  # `q_proj` selects `qkv_proj` (lora/utils.py, `is_in_target_modules`)
    splits_expert_lora = _since(0, 21)  # under --enable-expert-parallel (lora/layers/fused_moe.py)
    mixes_expert_layouts = _since(0, 22)  # --enable-mixed-moe-lora-format (config/lora.py)
    serves_pooling_adapters = _since(0, 31)  # with a head in modules_to_save (lora/peft_helper.py)
    caches_by_path = _since(0, 31)  # and not by name alone (v1/core/kv_cache_utils.py, `_gen_lora_extra_hash_keys`)
    reads_patterns = _since(0, 32)  # rank_pattern and alpha_pattern (lora/peft_helper.py)
    checks_init = _since(0, 32)  # it rejects an init_lora_weights that it does not know (lora/peft_helper.py)
    switches_at_full_speed = _since(0, 33)  # it clears `load_inplace` after a load (openai/models/serving.py)
    scales_embedding_updates = _since(0, 34)  # by the layer's embed_scale (lora/layers/vocab_parallel_embedding.py)
    shares_key_lora_with_values = _since(0, 34)  # under `attention_k_eq_v` (model_executor/models/gemma4.py)
    implies_classification_heads = _since(0, 34)  # by task_type, without modules_to_save (lora/peft_helper.py)
    keeps_base_requests_apart = _since(0, 33)  # from LoRA in their batch, on a CPU (lora/ops/torch_ops/lora_ops.py)
    embeddings_need_flag = _since(0, 35)  # LoRA on embeddings is off by default (config/lora.py)

    def __str__(self) -> str:
        return f"vLLM {self.version}"

    @cached_property
    def known(self) -> Version | None:
        """The recorded version that stands for this one, or None if this one is older than all records."""
        return records.nearest_known(self.version)

    @cached_property
    def flags(self) -> ServerFlags | None:
        if self.options is None:
            return None
        return ServerFlags(self.options, records.flags(self.known or records.KNOWN_VERSIONS[0]))

    @property
    def quantization(self) -> str | None:
        return self.flags.quantization if self.flags else None

    @property
    def prompt_options(self) -> PromptOptions | None:
        flags = self.flags
        if flags is None:
            return None

        generation_config = flags.value("--generation-config")
        if generation_config in ("auto", "vllm"):  # under `vllm` too, the stop tokens are the base model's
            generation_config = None
        return PromptOptions(
            tokenizer=flags.value("--tokenizer"),
            chat_template=flags.value("--chat-template"),
            generation_config=generation_config,
            variables=flags.template_variables,
            unchecked=tuple(flags.of_class(FlagClass.UNCHECKED_FOR_PROMPTS)),
        )

    def architecture(self, base: BaseModel | None) -> records.Architecture | None:
        if self.known is None or base is None or not base.architecture:
            return None
        name = base.architecture
        causal_lm_name = _POOLING_CLASS.sub("ForCausalLM", name)  # models/registry.py, `_normalize_arch`
        return records.architecture(self.known, name) or records.architecture(self.known, causal_lm_name)

    def layout(self, base: BaseModel, *, pooling: bool = False) -> Layout | None:
        architecture = self.architecture(base)
        if architecture is None or architecture.layout is None:
            return None
        assert self.known is not None

        layout = architecture.layout
        if architecture.transformers_backend and not self.scales_embedding_updates:
            layout = msgspec.structs.replace(layout, knows_embedding_scale=False)
        if layout.pooling:
            return layout

        has_own_record = records.architecture(self.known, base.architecture) is not None
        if has_own_record and not pooling:
            return layout
        if any(keys.is_tower(module) for module in base.modules):
            return None
        return layout.as_pooling()

    @property
    def scales_experts_for_rslora(self) -> bool:
        """Whether LoRA on experts gets the scale of rsLoRA (lora/lora_weights.py, `pack_moe`)."""
        release = (self.known or self.version).release
        return release < (0, 12) or release >= (0, 30)
