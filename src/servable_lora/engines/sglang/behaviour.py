"""One version of SGLang, with a server's flags or without. This is what its rules look at."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from servable_lora.artifacts import keys, model_config
from servable_lora.artifacts.adapter import Adapter
from servable_lora.artifacts.base_model import BaseModel
from servable_lora.artifacts.prompt_record import PromptOptions
from servable_lora.engines.sglang import layers, records
from servable_lora.engines.sglang.flags import COMMAND_LINE, ServerFlags
from servable_lora.rules import Check
from servable_lora.rules.engine_model import Advice, EngineModel, Releases, UnderLoad
from servable_lora.rules.placement import LayerMap

_ADAPTER_NAME = re.compile(r"(\.lora_(?:embedding_)?[AB])\.(?!(?:weight|bias)$)[^.]+(?=\.weight$|$)")
_OPTIONAL_PROJECTIONS = ("k_proj", "up_proj")
_STRICT = "--lora-strict-loading"
_HAS_WINDOWS = re.compile(r"Gemma[23]|Cohere2")
_NORM = re.compile(r"norm\.(weight|bias)$")
_WHOLE_EMBEDDING = re.compile(r"(?<=\.)(embed_tokens|lm_head)\.weight$")

_ENDS = "SGLang loads the adapter without an error, and the server ends at the first request for it."
_MAY_END = "SGLang loads the adapter without an error. It then ignores them, or ends at the first request for it."
_EFFECTS = {
    "empty-tensor": _ENDS,
    "flat-tensor": _ENDS,
    "extra-dimension": _ENDS,
    "rank-mismatch": _ENDS,
    "shape-mismatch": _ENDS,
    "unpaired-tensor": _MAY_END,
    "extra-tensor": _MAY_END,
    "no-tensors": "SGLang loads the adapter, and answers as the base model does.",
    "unmatched-module": "SGLang rejects a layer past the model's last, and ignores the others or misplaces them.",
    "rejected-module": "It fails as it starts, or at the first request for the adapter.",
}


class Sglang(EngineModel):
    key = "sglang"
    name = "SGLang"
    releases = Releases(records.KNOWN_VERSIONS, list(records.SHIPPED), significant_numbers=3)
    command_line = COMMAND_LINE
    effects = _EFFECTS
    unwanted_files = ("added_tokens.json",)
    advice = Advice(test_in_float32="Test it with SGLang on a CPU, where it can run LoRA in float32.")

    @cached_property
    def flags(self) -> ServerFlags | None:
        if self.options is None:
            return None
        return ServerFlags(self.options, records.flags(self.known or records.KNOWN_VERSIONS[0]))

    @property
    def under_load(self) -> UnderLoad:
        """Its prefix cache goes by an id that each load makes anew, so a switch is safe."""
        if self.flags and self.flags.http_workers > 1:
            reason = "with --tokenizer-worker-num above 1, each worker has its own list of adapters"
            return UnderLoad(separate_adapter_lists=reason)
        return UnderLoad()

    @property
    def prompt_options(self) -> PromptOptions | None:
        flags = self.flags
        if flags is None:
            return None

        unchecked = list(flags.unchecked_for_prompts)
        template = flags.value("--chat-template")
        if template is not None and not template.endswith(".jinja"):  # it is one of SGLang's own, or its JSON form
            unchecked.append(f"--chat-template {template}")
            template = None

        stop_ids = flags.overrides.get("eos_token_id")
        if not isinstance(stop_ids, list):
            stop_ids = [stop_ids]

        return PromptOptions(
            tokenizer=flags.value("--tokenizer-path"),
            chat_template=template,
            variables=flags.template_variables,
            unchecked=tuple(unchecked),
            stop_ids=tuple(token_id for token_id in stop_ids if type(token_id) is int),
            chooses_sampling=flags.value("--sampling-defaults") == "openai",
        )

    def layout(self, base: BaseModel, *, pooling: bool = False) -> layers.SglangLayout | None:
        if self.known is None or pooling:
            return None
        return records.layouts(self.known).get(base.architecture or "")

    def absent_projections(self, layer_map: LayerMap, parent: str, present: Collection[str]) -> list[str]:
        """It finds the parts of a joined layer only through the first, and then needs all but the optional ones."""
        absent = []
        for first, *others in layers.PACKED.values():
            if first not in present:
                has_others = any(part in present for part in others)
                if not (has_others and _may_have(layer_map, parent, first)):
                    continue
                absent.append(first)
            absent += [part for part in others if part not in present and part not in _OPTIONAL_PROJECTIONS]
        return absent

    def as_read(self, adapter: Adapter) -> Adapter:
        """Return the adapter with its keys as SGLang understands them.

        SGLang looks for `lora_A` anywhere in a key, so an adapter's name in the key does no harm. It skips a whole
        embedding, as it skips PEFT's copy of one.
        """
        tensors = adapter.tensors or {}
        renamed = {_key_as_read(key): tensor for key, tensor in tensors.items()}
        adapter_names = {_adapter_name_in(key) for key in tensors if ".lora_A" in key}

        is_ambiguous = len(renamed) != len(tensors) or len(adapter_names) > 1
        if is_ambiguous or renamed.keys() == tensors.keys():
            return adapter
        return dataclasses.replace(adapter, tensors=renamed)

    def passes_over(self, key: str) -> bool:
        """Whether SGLang skips this whole weight.

        It skips that of a norm, but would mistake that of a projection for a lora_B (srt/lora/mem_pool.py).
        """
        return _NORM.search(key) is not None and not _loads_strictly(self)

    def followed_settings(self, overrides: Mapping[str, Any]) -> set[str]:
        return {model_config.LENGTH}

    def supports_quantization(self, method: str) -> bool:
        return method in ("fp8", "awq", "gptq", "compressed-tensors")

    def may_end_server(self, layer_map: LayerMap) -> bool:
        """Whether the adapter may crash the server.

        SGLang compares a tensor with its layer only at the first request, and does so in an assertion.
        """
        return any(placed.support is None or placed.size is None for placed in layer_map.placements)


def _may_have(layer_map: LayerMap, parent: str, first: str) -> bool:
    """Whether the block may have this projection. An MLP without a gate has an up_proj that stands alone."""
    return first != "gate_proj" or ".experts." in parent or f"{parent}.{first}" in layer_map.base_modules


def _key_as_read(key: str) -> str:
    without_adapter_name = _ADAPTER_NAME.sub(r"\1", key)
    return _WHOLE_EMBEDDING.sub(r"\1.base_layer.weight", without_adapter_name)


def _adapter_name_in(key: str) -> str:
    """Return the adapter's name in a key, such as `default` in `lora_A.default.weight`, or "" if it has none."""
    match = _ADAPTER_NAME.search(key)
    if match is None:
        return ""
    return match[0].rpartition(".")[2]


def _loads_strictly(engine: object) -> bool:
    return isinstance(engine, Sglang) and engine.flags is not None and engine.flags.has(_STRICT)


def layout_of(check: Check) -> layers.SglangLayout | None:
    layout = check.layers.layout
    return layout if isinstance(layout, layers.SglangLayout) else None


def ignored_window_size(check: Check) -> int | None:
    """Return the base model's sliding window, if SGLang's code for the model has none and a text can be longer."""
    if check.base is None or check.layers.layout is None:
        return None
    if _HAS_WINDOWS.match(check.base.architecture or ""):
        return None

    settings = check.base.settings | model_config.settings(check.facts.config_overrides)
    window = settings.get("sliding_window")
    if type(window) is not int or window <= 0 or not settings.get("use_sliding_window", True):
        return None

    max_length = settings.get(model_config.LENGTH)
    if type(max_length) is int and max_length <= window:
        return None
    return window


def listed_targets(check: Check) -> set[str]:
    """Return the targets that the adapter's config asks the server to have prepared."""
    listed = check.config.target_modules
    if not isinstance(listed, list):
        return set()
    return layers.targets(listed)


def used_targets(check: Check) -> set[str]:
    """Return the targets that the server must have prepared to apply the adapter's tensors."""
    layout = layout_of(check)
    placements = check.layers.placements

    used = [placed for placed in placements if placed.support in ("applied", "embedding", None) and not placed.experts]
    if layout is None:
        targets = layers.targets(placed.pair.module for placed in used)
    else:
        targets = {layout.target_of(placed.served_name) for placed in used}
        rejects_other_tensors = _loads_strictly(check.engine) or not layout.skips_others
        if rejects_other_tensors and isinstance(check.config.target_modules, str):
            copied_modules = [keys.copied_module(key) for key in check.tensors]
            targets |= layers.targets(module for module in copied_modules if module)

    if any(placed.experts for placed in placements):
        targets |= layers.ON_EXPERTS
    return targets
