"""Choosing the engine and its version. No other module outside `engines/vllm/` imports from there."""

import contextlib
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

from packaging.version import Version

from servable_lora.artifacts.versions import VersionSource, installed_version, parse_version
from servable_lora.engines.protocol import Engine, Installation
from servable_lora.engines.vllm.engine import Vllm
from servable_lora.engines.vllm.flag_words import Option, split_text
from servable_lora.engines.vllm.records import KNOWN_VERSIONS

if TYPE_CHECKING:
    from servable_lora.engines.vllm.plugin import Admit

DEFAULT_ENGINE: Engine = Vllm(KNOWN_VERSIONS[-1], "newest")
RULES = {rule.name: rule for group in DEFAULT_ENGINE.rule_groups for rule in group}


@dataclass(frozen=True)
class TargetOptions:
    """What the user has said about the server."""

    version: Version | None = None
    flags: tuple[Option, ...] | None = None
    smoke_version: Version | None = None
    """The version that a smoke test will run, or that the given interpreter has."""
    is_cpu_build: bool = False

    @classmethod
    def of(cls, vllm: str | None, vllm_args: str | None, *, is_cpu_build: bool = False) -> "TargetOptions":
        flags = (
            None if vllm_args is None else Vllm(KNOWN_VERSIONS[-1], "newest").with_args(split_text(vllm_args)).options
        )
        return cls(None if vllm is None else parse_version(vllm), flags, is_cpu_build=is_cpu_build)

    def with_installation(self, found: Installation) -> "TargetOptions":
        return replace(self, smoke_version=parse_version(found.version), is_cpu_build=found.is_cpu_build)

    def engine(self, recorded: Version | None = None) -> Engine:
        """`recorded` is the version in the adapter's manifest."""
        choices: dict[VersionSource, Version | None] = {
            "given": self.version,
            "smoke": self.smoke_version,
            "manifest": recorded,
        }
        source, version = next(((s, v) for s, v in choices.items() if v), None) or _installed_or_newest()
        return Vllm(version, source, self.flags, self.is_cpu_build or version.local == "cpu")


def register_resolver(admit: "Admit") -> None:
    """Only inside vLLM."""
    from servable_lora.engines.vllm import plugin

    plugin.register(admit)


def _installed_or_newest() -> tuple[VersionSource, Version]:
    with contextlib.suppress(ModuleNotFoundError, ValueError):
        if find_spec("vllm"):
            return "installed", parse_version(installed_version("vllm"))
    return "newest", KNOWN_VERSIONS[-1]
