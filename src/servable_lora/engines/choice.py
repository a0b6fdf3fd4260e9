"""Choosing the engines and their versions, from the user's arguments, an installation, a server or a manifest."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec

from packaging.version import Version

from servable_lora.artifacts.manifest import EngineRecord
from servable_lora.artifacts.versions import VersionSource, installed_version, parse_version
from servable_lora.engines import registry
from servable_lora.engines.launcher import Installation
from servable_lora.formats.command_line import Option
from servable_lora.rules import EngineModel


@dataclass(frozen=True)
class EngineChoice:
    """What the user has said about one engine's server, and what it has shown itself."""

    key: str
    version: Version | None = None
    flags: tuple[Option, ...] | None = None
    smoke_version: Version | None = None
    """The version that a smoke test will run, or that the given interpreter has."""
    is_cpu_build: bool = False
    is_running: bool = False

    @classmethod
    def parse(cls, key: str, version: str | None, args: str | None) -> "EngineChoice":
        """Check the values of `--KEY` and `--KEY-args`."""
        newest = registry.newest(key)
        choice = cls(key)
        if args is not None:
            choice = replace(choice, flags=newest.with_args(newest.command_line.split(args)).options)
        if version is not None:
            choice = replace(choice, version=_given_version(newest, version))
        return choice

    def engine(self, recorded: EngineRecord | None = None) -> EngineModel:
        """`recorded` is the server in the adapter's manifest."""
        source, version = self._version(recorded)
        is_cpu_build = self.is_cpu_build or version.local == "cpu"
        engine = registry.find(self.key).model(version, source, self.flags, is_cpu_build, self.is_running)
        if recorded and recorded.is_cpu_build and recorded.args == engine.args:
            return replace(engine, is_cpu_build=True)
        return engine

    def _version(self, recorded: EngineRecord | None) -> tuple[VersionSource, Version]:
        if self.version:
            return "given", self.version
        if self.smoke_version:
            return "smoke", self.smoke_version
        if recorded:
            return "manifest", parse_version(recorded.version)
        with contextlib.suppress(ModuleNotFoundError, ValueError):
            if find_spec(self.key):
                return "installed", parse_version(installed_version(self.key))
        return "newest", registry.newest(self.key).version


@dataclass(frozen=True)
class EngineChoices:
    """The engines that were asked for, in the registry's order. With none, those in a manifest, or the default one."""

    asked: tuple[EngineChoice, ...] = ()

    @classmethod
    def of(cls, **arguments: str | None) -> "EngineChoices":
        """Parse the arguments `KEY` and `KEY_args` of each engine. Either of them asks for that engine."""
        asked = []
        for engine in registry.registered():
            version = arguments.get(engine.key)
            args = arguments.get(f"{engine.key}_args")
            if version is not None or args is not None:
                asked.append(EngineChoice.parse(engine.key, version, args))
        return cls(tuple(asked))

    @property
    def each(self) -> tuple[EngineChoice, ...]:
        return self.asked or (EngineChoice(registry.DEFAULT_KEY),)

    def of_engine(self, key: str) -> EngineChoice:
        for choice in self.asked:
            if choice.key == key:
                return choice
        return EngineChoice(key)

    def with_choice(self, choice: EngineChoice) -> "EngineChoices":
        by_key = {each.key: each for each in (*self.asked, choice)}
        return EngineChoices(tuple(by_key[each.key] for each in registry.registered() if each.key in by_key))

    def including(self, key: str) -> "EngineChoices":
        return self.with_choice(self.of_engine(key))

    def with_installation(self, key: str, installation: Installation) -> "EngineChoices":
        version = parse_version(installation.version)
        choice = replace(self.of_engine(key), smoke_version=version, is_cpu_build=installation.is_cpu_build)
        return self.with_choice(choice)

    def first_engine(self) -> EngineModel:
        return self.each[0].engine()

    def engines(self, recorded: Mapping[str, EngineRecord] = {}) -> list[EngineModel]:
        """`recorded` has the servers in the adapter's manifest."""
        choices = self.asked or tuple(map(EngineChoice, recorded)) or self.each
        return [choice.engine(recorded.get(choice.key)) for choice in choices]

    def given_flags(self) -> dict[str, tuple[str, ...]]:
        """Return each `--KEY-args` that was given, with its words, for a command that must have them again."""
        given = {f"--{choice.key}-args": choice.engine().args for choice in self.asked}
        return {option: words for option, words in given.items() if words}


def _given_version(newest: EngineModel, text: str) -> Version:
    """Parse a version. If the engine's features come with the third number, `1.0` means the newest of those."""
    version = parse_version(text, newest.name, str(newest.version))
    if text.count(".") + 1 >= newest.releases.significant_numbers:
        return version
    alike = [known for known in newest.releases.known if known.release[:2] == version.release[:2]]
    return max(alike, default=version)
