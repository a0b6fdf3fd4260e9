"""How vLLM's handling of LoRA depends on its version. This is what its rules look at."""

import re
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, ClassVar

import msgspec

from servable_lora.artifacts import keys, model_config
from servable_lora.artifacts.base_model import BaseModel
from servable_lora.artifacts.layout import Layout
from servable_lora.artifacts.prompt_record import PromptOptions
from servable_lora.engines.vllm import records
from servable_lora.engines.vllm.flag_classes import FlagClass
from servable_lora.engines.vllm.flags import COMMAND_LINE, ServerFlags
from servable_lora.rules.engine_model import Advice, EngineModel, Releases, UnderLoad
from servable_lora.rules.placement import LayerMap

_POOLING_CLASS = re.compile(r"(ForSequenceClassification|Model)$")


def _since(*release: int) -> "cached_property[bool]":
    """Return a property that is true for this release of vLLM and all later ones."""
    return cached_property(lambda target: (target.known or target.version).release >= release)


class Vllm(EngineModel):
    key = "vllm"
    name = "vLLM"
    releases = Releases(records.KNOWN_VERSIONS, list(records.SHIPPED))
    command_line = COMMAND_LINE
    vocabulary_padding = 64
    advice = Advice(
        find_cause="Run `servable-lora verify --smoke loader` to see which modules are used, and check the server's "
        "flags.",
        test_in_float32="Test it on a CPU build of vLLM, which can run LoRA in float32.",
    )
    effects: ClassVar[Mapping[str, str]] = {"unknown-quantization": "vLLM cannot load that without a plugin."}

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
    towers_enable_lora = _since(0, 36)  # --enable-tower-connector-lora is enough (engine/arg_utils.py)
    takes_fewer_embedding_rows = _since(0, 36)  # than the base model has (lora/lora_model.py)

    @cached_property
    def flags(self) -> ServerFlags | None:
        if self.options is None:
            return None
        known_flags = records.flags(self.known or records.KNOWN_VERSIONS[0])
        return ServerFlags(self.options, known_flags, towers_enable_lora=self.towers_enable_lora)

    @property
    def refusals(self) -> list[records.Refusal]:
        return records.release(self.known).refusals if self.known else []

    @property
    def needs_transformers_4(self) -> bool:
        return self.known is None or "<5" in records.release(self.known).transformers.split(",")

    def serves_embedding_rows(self, base: BaseModel, rows: int) -> bool:
        has_every_token = (base.token_count or 0) <= rows < (base.vocab_size or 0)
        return rows == base.vocab_size or (self.takes_fewer_embedding_rows and has_every_token)

    def trial(self, base: BaseModel | None) -> records.Trial | None:
        architecture = self.architecture(base)
        return architecture.trial if architecture else None

    def absent_projections(self, layer_map: LayerMap, parent: str, present: Collection[str]) -> list[str]:
        trial = self.trial(layer_map.base)
        if trial is None or layer_map.layout is None:
            return []

        absent = []
        for layer, parts in layer_map.layout.packed.items():
            failing = trial.not_loaded.get(keys.any_layer(f"{parent}.{layer}"), [])
            if [part for part in parts if part in present] in failing and parts not in failing:
                absent += [part for part in parts if part not in present]
        return absent

    @property
    def accepts_both_expert_layouts(self) -> bool:
        return self.flags is not None and self.flags.mixed_experts

    @property
    def under_load(self) -> UnderLoad:
        separate_adapter_lists = None
        if self.flags and (self.flags.number("--api-server-count") or 1) > 1:
            separate_adapter_lists = "with --api-server-count above 1, each API process has its own list of adapters"
        return UnderLoad(
            replaces_in_place=True,
            fails_requests_in_a_switch=not self.loads_in_place,
            caches_by_name_alone=not self.caches_by_path,
            slow_after_switch=None if self.switches_at_full_speed else "0.33",
            mixes_up_base_requests=not self.keeps_base_requests_apart,
            separate_adapter_lists=separate_adapter_lists,
            replicas=self.flags.data_parallel if self.flags else 1,
        )

    def followed_settings(self, overrides: Mapping[str, Any]) -> set[str]:
        rope_type = overrides.get(model_config.ROPE, {}).get("rope_type")
        if self.reads_rope_parameters and rope_type in ("default", "linear", "yarn", "llama3"):
            return {model_config.ROPE, model_config.LENGTH}
        return set()

    def supports_quantization(self, method: str) -> bool:
        return self.known is None or method in records.release(self.known).quantizations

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
            chooses_sampling=flags.has("--override-generation-config") or flags.value("--generation-config") == "vllm",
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
