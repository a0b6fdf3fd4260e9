"""Choosing the engines and their versions. No other module outside an engine's own package imports from there."""

import contextlib
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal, NamedTuple

from packaging.version import Version

from servable_lora.artifacts.manifest import Manifest
from servable_lora.artifacts.versions import VersionSource, installed_version, parse_version
from servable_lora.engines.command_line import Option
from servable_lora.engines.protocol import Engine, Installation, Server
from servable_lora.engines.vllm.engine import Vllm
from servable_lora.engines.vllm.flag_words import COMMAND_LINE
from servable_lora.engines.vllm.records import KNOWN_VERSIONS
from servable_lora.errors import HttpError, KeyRefusedError, NotRunError, UsageError
from servable_lora.rules import Rule

if TYPE_CHECKING:
    from servable_lora.engines.recorder import Recorder
    from servable_lora.engines.sglang.engine import Sglang
    from servable_lora.engines.vllm.plugin import Admit

EngineKey = Literal["vllm", "sglang"]

_VLLM = Vllm(KNOWN_VERSIONS[-1], "newest")
DEFAULT_ENGINE: Engine = _VLLM


@functools.cache
def _sglang() -> "Sglang":
    """Those who do not ask for it do not wait for its import."""
    from servable_lora.engines.sglang.engine import Sglang
    from servable_lora.engines.sglang.records import KNOWN_VERSIONS

    return Sglang(KNOWN_VERSIONS[-1], "newest")


def newest(key: str) -> Engine:
    return _sglang() if key == "sglang" else _VLLM


def all_engines() -> list[Engine]:
    return [_VLLM, _sglang()]


def rules_by_name() -> dict[str, dict[str, Rule]]:
    """For each name, that rule in each engine that has it."""
    found: dict[str, dict[str, Rule]] = {}
    for engine in all_engines():
        for rule in (rule for group in engine.rule_groups for rule in group):
            found.setdefault(rule.name, {})[engine.name] = rule
    return found


@dataclass(frozen=True)
class EngineOptions:
    """What the user has said about one engine's server, and what it has shown itself."""

    key: EngineKey = "vllm"
    version: Version | None = None
    flags: tuple[Option, ...] | None = None
    smoke_version: Version | None = None
    """The version that a smoke test will run, or that the given interpreter has."""
    is_cpu_build: bool = False
    is_running: bool = False

    def engine(self, recorded: Version | None = None) -> Engine:
        """`recorded` is the version in the adapter's manifest."""
        choices: dict[VersionSource, Version | None] = {
            "given": self.version,
            "smoke": self.smoke_version,
            "manifest": recorded,
        }
        source, version = next(((s, v) for s, v in choices.items() if v), None) or _installed_or_newest(self.key)
        is_cpu_build = self.is_cpu_build or version.local == "cpu"
        if self.key == "sglang":
            return type(_sglang())(version, source, self.flags, is_cpu_build, is_running=self.is_running)
        return Vllm(version, source, self.flags, is_cpu_build)


@dataclass(frozen=True)
class TargetOptions:
    """The engines that were asked for, vLLM first. With none, those in an adapter's manifest, or else vLLM."""

    asked: tuple[EngineOptions, ...] = ()

    @classmethod
    def of(
        cls,
        vllm: str | None,
        vllm_args: str | None,
        sglang: str | None = None,
        sglang_args: str | None = None,
        *,
        is_cpu_build: bool = False,
    ) -> "TargetOptions":
        asked = []
        if (vllm, vllm_args) != (None, None):
            flags = None if vllm_args is None else _VLLM.with_args(COMMAND_LINE.split(vllm_args)).options
            asked.append(
                EngineOptions("vllm", None if vllm is None else parse_version(vllm), flags, None, is_cpu_build)
            )
        if (sglang, sglang_args) != (None, None):
            from servable_lora.engines.sglang import flags as sglang_flags

            version = None if sglang is None else parse_version(sglang, "SGLang", str(_sglang().version))
            if version and str(sglang).count(".") == 1:  # such as 1.0, for the newest of those
                known = (each.version for each in _sglang().recorded_versions())
                version = max((each for each in known if each.release[:2] == version.release[:2]), default=version)
            words = None if sglang_args is None else sglang_flags.COMMAND_LINE.split(sglang_args)
            asked.append(
                EngineOptions("sglang", version, None if words is None else _sglang().with_args(words).options)
            )
        return cls(tuple(asked))

    @property
    def each(self) -> tuple[EngineOptions, ...]:
        return self.asked or (EngineOptions(),)

    def of_engine(self, key: EngineKey) -> EngineOptions:
        return next((each for each in self.asked if each.key == key), EngineOptions(key))

    def with_engine(self, options: EngineOptions) -> "TargetOptions":
        others = (each for each in self.asked if each.key != options.key)
        return TargetOptions(tuple(sorted([*others, options], key=lambda each: each.key != "vllm")))

    def with_installation(self, found: Installation) -> "TargetOptions":
        options = self.of_engine("sglang" if found.distribution.startswith("sglang") else "vllm")
        version = parse_version(found.version)
        return self.with_engine(replace(options, smoke_version=version, is_cpu_build=found.is_cpu_build))

    def engine(self) -> Engine:
        """The first one."""
        return self.each[0].engine()

    def engines(self, manifest: Manifest | None = None) -> list[Engine]:
        if manifest is None:
            return [each.engine() for each in self.each]
        recorded: dict[EngineKey, str] = {} if manifest.only_sglang else {"vllm": manifest.target.vllm}
        recorded |= {"sglang": manifest.sglang.version} if manifest.sglang else {}
        asked = self.asked or tuple(map(EngineOptions, recorded)) or self.each
        return [each.engine(parse_version(recorded[each.key]) if each.key in recorded else None) for each in asked]


class Connection(NamedTuple):
    server: Server
    version: str
    options: EngineOptions
    """With the server's version, and with the flags that it shows."""


def connect(url: str, options: TargetOptions, seconds_left: Callable[[], float]) -> Connection:
    """To whichever engine answers there. Only vLLM has `/version`, and only SGLang `/server_info`."""
    server = _VLLM.connect(url, os.environ.get("VLLM_API_KEY"), seconds_left)
    try:
        version, own = server.version(), options.of_engine("vllm")
        # On a GPU, a server with flags that only a CPU build accepts would not have started.
        own = replace(own, is_cpu_build=own.flags is not None)
    except (HttpError, KeyRefusedError) as error:
        if isinstance(error, HttpError) and error.status != 404:
            raise
        server = sglang = _sglang().connect(url, os.environ.get("SGLANG_API_KEY"), seconds_left)
        try:
            version, own = sglang.version(), options.of_engine("sglang")
        except KeyRefusedError:
            remedy = "Put its key in VLLM_API_KEY, or for SGLang in SGLANG_API_KEY."
            raise KeyRefusedError("The server refused the API key.", remedy) from None
        except (HttpError, NotRunError):
            raise error from None
        try:
            shown = _sglang().with_args(sglang.shown_flags()).options or ()
        except UsageError as wrong:
            raise NotRunError(f"The flags that the server shows cannot be read. {wrong}", "Check its URL.") from None
        own = replace(own, flags=(*(own.flags or ()), *shown), is_running=True)
    with contextlib.suppress(UsageError):
        own = replace(own, smoke_version=parse_version(version))
    return Connection(server, version, own)


def recorder(key: EngineKey) -> "Recorder":
    from servable_lora.engines.sglang import recording as sglang
    from servable_lora.engines.vllm import recording as vllm

    return sglang.RECORDER if key == "sglang" else vllm.RECORDER


def register_resolver(admit: "Admit") -> None:
    """Only inside vLLM."""
    from servable_lora.engines.vllm import plugin

    plugin.register(admit)


def _installed_or_newest(key: EngineKey) -> tuple[VersionSource, Version]:
    with contextlib.suppress(ModuleNotFoundError, ValueError):
        if find_spec(key):
            return "installed", parse_version(installed_version(key))
    return "newest", newest(key).version
