"""The server that a verdict is about."""

import contextlib
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import Literal

from packaging.version import InvalidVersion, Version

from servable_lora.errors import UsageError
from servable_lora.target import facts
from servable_lora.target.flags import ServerFlags, parse_flags

Source = Literal["given", "smoke", "manifest", "installed", "newest"]


@dataclass(frozen=True)
class Target:
    version: Version
    source: Source
    flags: ServerFlags | None = None
    """None if the server is yet to be started, with whichever flags the adapter needs."""

    def __str__(self) -> str:
        return f"vLLM {self.version}"

    @cached_property
    def known(self) -> Version | None:
        """The recorded version by which this one is judged. None before the records start."""
        return facts.nearest_known(self.version)

    def architecture(self, name: str | None) -> facts.Architecture | None:
        return facts.architecture(self.known, name) if self.known and name else None

    def _since(self, *release: int) -> bool:
        return (self.known or self.version).release >= release

    @property
    def splits_fused_experts(self) -> bool:
        """Whether it reads a fused B in PEFT's order (vllm/lora/model_manager.py, `_stack_moe_lora_weights`)."""
        return self._since(0, 19)

    @property
    def mixes_expert_layouts(self) -> bool:
        return self._since(0, 26)

    @property
    def targets_packed_parts(self) -> bool:
        """Whether `--lora-target-modules q_proj` selects `qkv_proj` (vllm/lora/utils.py, `is_in_target_modules`)."""
        return self._since(0, 26)

    @property
    def scales_experts_for_rslora(self) -> bool:
        """vllm/lora/lora_weights.py, `pack_moe`"""
        return self._since(0, 30) or not self._since(0, 13)

    @property
    def serves_classification_heads(self) -> bool:
        return self._since(0, 31)

    @property
    def reads_patterns(self) -> bool:
        """Whether it honours `rank_pattern` and `alpha_pattern` (vllm/lora/peft_helper.py)."""
        return self._since(0, 32)

    @property
    def checks_init(self) -> bool:
        """Whether it rejects an `init_lora_weights` that it does not know to be harmless (the same file)."""
        return self._since(0, 32)

    @property
    def scales_embedding_updates(self) -> bool:
        """Whether a layer's own `embed_scale` reaches its LoRA (vllm/lora/layers/vocab_parallel_embedding.py)."""
        return self._since(0, 34)

    @property
    def embeddings_need_flag(self) -> bool:
        """Whether embedding LoRA is off by default (vllm/config/lora.py)."""
        return self._since(0, 35)

    @property
    def largest_vocabulary(self) -> int:
        """For a model whose `lm_head` takes LoRA (vllm/lora/layers/logits_processor.py)."""
        return 258_048 if self._since(0, 19) else 257_024


def version_of(distribution: str) -> str:
    from importlib import metadata  # a tenth of a short run, if it is imported unasked

    return metadata.version(distribution)


def parse_version(text: str) -> Version:
    try:
        version = Version(text) if isinstance(text, str) else None
    except InvalidVersion:
        version = None
    if version is None or len(version.release) < 2:
        raise UsageError(f'{text!r} is not a vLLM version. Give it as text, such as "{facts.KNOWN_VERSIONS[-1]}".')
    return Version(f"{version}.0") if str(version) == f"{version.major}.{version.minor}" else version


@dataclass(frozen=True)
class Wish:
    """What the user has said about the server."""

    version: Version | None = None
    flags: ServerFlags | None = None
    smoked: Version | None = None
    """The version that a smoke test will run."""

    @classmethod
    def of(cls, vllm: str | None, vllm_args: str | None) -> "Wish":
        return cls(None if vllm is None else parse_version(vllm), None if vllm_args is None else parse_flags(vllm_args))

    def target(self, recorded: Version | None = None) -> Target:
        choices: dict[Source, Version | None] = {"given": self.version, "smoke": self.smoked, "manifest": recorded}
        for source, version in choices.items():
            if version:
                return Target(version, source, self.flags)
        with contextlib.suppress(ModuleNotFoundError, ValueError):
            if find_spec("vllm"):
                return Target(parse_version(version_of("vllm")), "installed", self.flags)
        return Target(facts.KNOWN_VERSIONS[-1], "newest", self.flags)
