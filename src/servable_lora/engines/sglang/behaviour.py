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
    """None if the server is yet to be started, with whichever flags the adapter needs."""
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
        """The recorded version that stands for this one. None for a version that is older than all records."""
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
        if (flags := self.flags) is None:
            return None
        template, stops = flags.value("--chat-template"), flags.overrides.get("eos_token_id")
        is_jinja = template is None or template.endswith(".jinja")  # and not one of SGLang's own, or its JSON form
        return PromptOptions(
            tokenizer=flags.value("--tokenizer-path"),
            chat_template=template if is_jinja else None,
            variables=flags.template_variables,
            unchecked=(*flags.unchecked_for_prompts, *[f"--chat-template {template}"] * (not is_jinja)),
            stop_ids=tuple(each for each in (stops if isinstance(stops, list) else [stops]) if type(each) is int),
        )

    def layout(self, base: BaseModel, *, pooling: bool = False) -> layers.SglangLayout | None:
        return records.layouts(self.known).get(base.architecture or "") if self.known and not pooling else None

    def as_read(self, adapter: Adapter) -> Adapter:
        """It looks for `lora_A` anywhere in a key, and passes over a whole embedding as it does over PEFT's copy."""
        tensors = adapter.tensors or {}
        read = {
            _WHOLE_EMBEDDING.sub(r"\1.base_layer.weight", _ADAPTER_NAME.sub(r"\1", k)): t for k, t in tensors.items()
        }
        names = {
            found[0].rpartition(".")[2] if (found := _ADAPTER_NAME.search(k)) else "" for k in tensors if ".lora_A" in k
        }
        is_other = len(read) == len(tensors) and read.keys() != tensors.keys() and len(names) < 2
        return dataclasses.replace(adapter, tensors=read) if is_other else adapter

    def passes_over(self, key: str) -> bool:
        """It would take a projection's whole weight for a lora_B, but skips a norm's (srt/lora/mem_pool.py)."""
        return _NORM.search(key) is not None and not (self.flags and self.flags.has(_STRICT))

    def request_model(self, base_name: str, name: str) -> str:
        return f"{base_name}:{name}"

    def prompt_flag(self, flag: str, path: str) -> list[str]:
        """The stop tokens are not read from a folder, so they are among the required flags."""
        return [] if flag == "--generation-config" else super().prompt_flag(flag, path)

    def may_end_server(self, check: CheckInput[Target]) -> bool:
        """It compares a tensor with its layer only at the first request, by an assertion."""
        return any(placed.support is None or placed.size is None for placed in check.layers.placements)


def layout_of(check: CheckInput[Target]) -> layers.SglangLayout | None:
    return layout if isinstance(layout := check.layers.layout, layers.SglangLayout) else None


def ignored_window_size(check: CheckInput[Target]) -> int | None:
    """The base model's sliding window, if SGLang's code for the model has none and a text can be longer."""
    if not (check.base and check.layers.layout) or _HAS_WINDOWS.match(check.base.architecture or ""):
        return None
    settings = check.base.settings | model_config.settings(check.config_overrides)
    window, length = settings.get("sliding_window"), settings.get(model_config.LENGTH)
    if type(window) is not int or window <= 0 or not settings.get("use_sliding_window", True):
        return None
    return None if type(length) is int and length <= window else window


def listed_targets(check: CheckInput[Target]) -> set[str]:
    """What the config asks the server to have prepared."""
    listed = check.config.target_modules
    return layers.targets(listed) if isinstance(listed, list) else set()


def used_targets(check: CheckInput[Target]) -> set[str]:
    """What the server must have prepared for the tensors to be applied."""
    layout, placements = layout_of(check), check.layers.placements
    used = (each for each in placements if each.support in ("applied", "embedding", None) and not each.experts)
    found = (
        {layout.target_of(each.served_name) for each in used} if layout else layers.targets(p.pair.module for p in used)
    )
    is_strict = isinstance(target := check.target, SglangTarget) and target.flags and target.flags.has(_STRICT)
    if layout and (is_strict or not layout.skips_others) and isinstance(check.config.target_modules, str):
        found |= layers.targets(filter(None, map(keys.copied_module, check.tensors)))
    return found | (layers.ON_EXPERTS if any(each.experts for each in placements) else set())
