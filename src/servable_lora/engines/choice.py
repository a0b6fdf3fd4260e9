"""Choosing the engine and its version. No other module outside `engines/vllm/` imports from there."""

import contextlib
from dataclasses import dataclass
from importlib.util import find_spec

from packaging.version import Version

from servable_lora.artifacts.versions import VersionSource, installed_version, parse_version
from servable_lora.engines.protocol import Engine
from servable_lora.engines.vllm.engine import Vllm
from servable_lora.engines.vllm.flags import ServerFlags, parse_flags
from servable_lora.engines.vllm.records import KNOWN_VERSIONS

DEFAULT_ENGINE: Engine = Vllm(KNOWN_VERSIONS[-1], "newest")
RULES = {rule.name: rule for group in DEFAULT_ENGINE.rule_groups for rule in group}


@dataclass(frozen=True)
class TargetOptions:
    """What the user has said about the server."""

    version: Version | None = None
    flags: ServerFlags | None = None
    smoke_version: Version | None = None
    """The version that a smoke test will run."""

    @classmethod
    def of(cls, vllm: str | None, vllm_args: str | None) -> "TargetOptions":
        return cls(None if vllm is None else parse_version(vllm), None if vllm_args is None else parse_flags(vllm_args))

    def engine(self, recorded: Version | None = None) -> Engine:
        """`recorded` is the version in the adapter's manifest."""
        choices: dict[VersionSource, Version | None] = {
            "given": self.version,
            "smoke": self.smoke_version,
            "manifest": recorded,
        }
        for source, version in choices.items():
            if version:
                return Vllm(version, source, self.flags)
        with contextlib.suppress(ModuleNotFoundError, ValueError):
            if find_spec("vllm"):
                return Vllm(parse_version(installed_version("vllm")), "installed", self.flags)
        return Vllm(KNOWN_VERSIONS[-1], "newest", self.flags)
