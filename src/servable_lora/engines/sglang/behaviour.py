"""One version of SGLang, with a server's flags or without. This is what its rules look at."""

import dataclasses
import re
from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar

from packaging.version import Version

from servable_lora.artifacts import keys, model_config
from servable_lora.artifacts.adapter import Adapter
from servable_lora.artifacts.base_model import BaseModel
from servable_lora.artifacts.prompt_record import PromptOptions
from servable_lora.artifacts.versions import VersionSource
from servable_lora.engines.command_line import Option
from servable_lora.engines.sglang import layers, records
from servable_lora.engines.sglang.flags import OVERRIDES, ServerFlags
from servable_lora.rules import CheckInput, RuleGroup, Target
from servable_lora.rules.conventions import Conventions

_ADAPTER_NAME = re.compile(r"(\.lora_(?:embedding_)?[AB])\.(?!(?:weight|bias)$)[^.]+(?=\.weight$|$)")
_STRICT = "--lora-strict-loading"
_HAS_WINDOWS = re.compile(r"Gemma[23]|Cohere2")
_NORM = re.compile(r"norm\.(weight|bias)$")
_WHOLE_EMBEDDING = re.compile(r"(?<=\.)(embed_tokens|lm_head)\.weight$")


@dataclasses.dataclass(frozen=True)
class SglangTarget(Conventions):
    version: Version
    source: VersionSource
    options: tuple[Option, ...] | None = None
    """The given server's flags, or None if a server will be started with the flags that the adapter needs."""
    is_cpu_build: bool = False
    rule_groups: tuple[RuleGroup, ...] = ()
    is_running: bool = False
    """Whether its flags are final. Otherwise it can still take the rank and the modules from the adapter."""

    name = "SGLang"
    default_port = 30000
    replaces_in_place = False
    joined_projections = tuple(layers.PACKED.values())
    optional_projections = ("k_proj", "up_proj")
    flag_names: ClassVar[Mapping[str, str]] = {
        "--tokenizer": "--tokenizer-path",
        "--generation-config": OVERRIDES,
        "--lora-modules": "--lora-paths",
    }

    def __str__(self) -> str:
        return f"SGLang {self.version}"

    @cached_property
    def known(self) -> Version | None:
        """The recorded version that stands for this one, or None if this one is older than all records."""
        return records.nearest_known(self.version)

    @property
    def is_recorded(self) -> bool:
        return self.known is not None and self.known.release == self.version.release

    @cached_property
    def flags(self) -> ServerFlags | None:
        if self.options is None:
            return None
        return ServerFlags(self.options, records.flags(self.known or records.KNOWN_VERSIONS[0]))

    @property
    def quantization(self) -> str | None:
        return self.flags.value("--quantization") if self.flags else None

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
        )

    def layout(self, base: BaseModel, *, pooling: bool = False) -> layers.SglangLayout | None:
        if self.known is None or pooling:
            return None
        return records.layouts(self.known).get(base.architecture or "")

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

    def request_model(self, base_name: str, name: str) -> str:
        return f"{base_name}:{name}"

    def prompt_flag(self, flag: str, path: str) -> list[str]:
        """Return the words that point the server to this path.

        SGLang does not read the stop tokens from a folder, so they are among the required flags instead.
        """
        if flag == "--generation-config":
            return []
        return super().prompt_flag(flag, path)

    def may_end_server(self, check: CheckInput[Target]) -> bool:
        """Whether the adapter may crash the server.

        SGLang compares a tensor with its layer only at the first request, and does so in an assertion.
        """
        return any(placed.support is None or placed.size is None for placed in check.layers.placements)


def _key_as_read(key: str) -> str:
    without_adapter_name = _ADAPTER_NAME.sub(r"\1", key)
    return _WHOLE_EMBEDDING.sub(r"\1.base_layer.weight", without_adapter_name)


def _adapter_name_in(key: str) -> str:
    """Return the adapter's name in a key, such as `default` in `lora_A.default.weight`, or "" if it has none."""
    match = _ADAPTER_NAME.search(key)
    if match is None:
        return ""
    return match[0].rpartition(".")[2]


def _loads_strictly(target: object) -> bool:
    return isinstance(target, SglangTarget) and target.flags is not None and target.flags.has(_STRICT)


def layout_of(check: CheckInput[Target]) -> layers.SglangLayout | None:
    layout = check.layers.layout
    return layout if isinstance(layout, layers.SglangLayout) else None


def ignored_window_size(check: CheckInput[Target]) -> int | None:
    """Return the base model's sliding window, if SGLang's code for the model has none and a text can be longer."""
    if check.base is None or check.layers.layout is None:
        return None
    if _HAS_WINDOWS.match(check.base.architecture or ""):
        return None

    settings = check.base.settings | model_config.settings(check.config_overrides)
    window = settings.get("sliding_window")
    if type(window) is not int or window <= 0 or not settings.get("use_sliding_window", True):
        return None

    max_length = settings.get(model_config.LENGTH)
    if type(max_length) is int and max_length <= window:
        return None
    return window


def listed_targets(check: CheckInput[Target]) -> set[str]:
    """Return the targets that the adapter's config asks the server to have prepared."""
    listed = check.config.target_modules
    if not isinstance(listed, list):
        return set()
    return layers.targets(listed)


def used_targets(check: CheckInput[Target]) -> set[str]:
    """Return the targets that the server must have prepared to apply the adapter's tensors."""
    layout = layout_of(check)
    placements = check.layers.placements

    used = [placed for placed in placements if placed.support in ("applied", "embedding", None) and not placed.experts]
    if layout is None:
        targets = layers.targets(placed.pair.module for placed in used)
    else:
        targets = {layout.target_of(placed.served_name) for placed in used}
        rejects_other_tensors = _loads_strictly(check.target) or not layout.skips_others
        if rejects_other_tensors and isinstance(check.config.target_modules, str):
            copied_modules = [keys.copied_module(key) for key in check.tensors]
            targets |= layers.targets(module for module in copied_modules if module)

    if any(placed.experts for placed in placements):
        targets |= layers.ON_EXPERTS
    return targets
