"""What one version of an engine does with an adapter. Each engine's package has a subclass."""

import abc
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeVar

from packaging.version import Version

from servable_lora.artifacts.adapter import Adapter
from servable_lora.artifacts.base_model import BaseModel
from servable_lora.artifacts.layout import Layout
from servable_lora.artifacts.prompt_record import PromptOptions
from servable_lora.artifacts.versions import VersionSource
from servable_lora.formats.command_line import CommandLine, Option, ParsedFlags
from servable_lora.rules.placement import LayerMap
from servable_lora.rules.rule import RuleGroup

SameEngine = TypeVar("SameEngine", bound="EngineModel")


class Releases(NamedTuple):
    """The versions of an engine of which there is a record."""

    known: Sequence[Version]
    """In order. The user's own records are among them."""
    shipped: Sequence[Version]
    significant_numbers: int = 2
    """How many of a version's numbers decide what it can do."""

    def same_release(self, one: Version, other: Version) -> bool:
        return one.release[: self.significant_numbers] == other.release[: self.significant_numbers]

    def nearest(self, version: Version) -> Version | None:
        """Return the record of that release, or else the one before. None if it is older than all records."""
        if version.release < self.known[0].release:
            return None
        for known in reversed(self.known):
            if known.release <= version.release or self.same_release(known, version):
                return known
        return None

    def around(self, version: Version) -> tuple[Version, Version] | None:
        """For a version between two records, return the nearest one and the one on its other side."""
        nearest = self.nearest(version)
        if nearest is None or nearest.release == version.release:
            return None
        if version.release < nearest.release:
            return nearest, self.known[self.known.index(nearest) - 1]
        if self.same_release(nearest, version) or nearest == self.known[-1]:
            return None
        return nearest, self.known[self.known.index(nearest) + 1]


class Advice(NamedTuple):
    """The remedies for a failed test on a server, which depend on what can be done with the engine."""

    find_cause: str = "Check the server's flags, and see its log."
    test_in_float32: str = "Test it on a server that runs in float32."


class UnderLoad(NamedTuple):
    """What a running server does when its adapters change, and when they share a batch."""

    replaces_in_place: bool = False
    """Whether it loads an adapter over one in use. Otherwise it unloads that one, once its requests have ended."""
    fails_requests_in_a_switch: bool = False
    caches_by_name_alone: bool = False
    """Whether its prefix cache takes the old and the new adapter of one name for the same."""
    slow_after_switch: str | None = None
    """If a replaced adapter is slow until a restart, the first version in which it is not."""
    mixes_up_base_requests: bool = False
    """Whether, on some hardware, a request for the base model gets the adapter of another one in its batch.

    It also gets the LoRA on lm_head that was loaded last, even after that adapter has been unloaded.
    """
    separate_adapter_lists: str | None = None
    """Why the processes behind one URL each have a list of adapters of their own, if they do."""
    replicas: int = 1
    """How many data-parallel ranks have to be told of a change one by one."""


@dataclasses.dataclass(frozen=True)
class EngineModel(abc.ABC):
    """One version of an engine, with the flags of a given server or without. It does no I/O but read its records."""

    version: Version
    source: VersionSource
    options: tuple[Option, ...] | None = None
    """None if the server is yet to be started, with whichever flags the adapter needs."""
    is_cpu_build: bool = False
    """Whether it is known to be one."""
    is_running: bool = False
    """Whether its flags are final. Otherwise it may still take some settings from the adapter."""

    key: ClassVar[str]
    """Its name in our own flags and in reports."""
    name: ClassVar[str]
    releases: ClassVar[Releases]
    command_line: ClassVar[CommandLine]
    rule_groups: ClassVar[Sequence[RuleGroup]]
    advice: ClassVar[Advice] = Advice()
    effects: ClassVar[Mapping[str, str]] = {}
    """What it does about the problem that a shared rule finds, by the rule's name."""
    vocabulary_padding: ClassVar[int | None] = None
    """The multiple to which it pads the vocabulary, if that does not follow the number of GPUs."""
    unwanted_files: ClassVar[Sequence[str]] = ()
    """Tokenizer files for which it may reject an adapter, and which a repair therefore leaves out."""

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @cached_property
    def known(self) -> Version | None:
        """The recorded version that stands for this one. None for a version that is older than all records."""
        return self.releases.nearest(self.version)

    @property
    def is_recorded(self) -> bool:
        return self.known is not None and self.releases.same_release(self.known, self.version)

    def in_version(self: SameEngine, version: Version) -> SameEngine:
        return dataclasses.replace(self, version=version)

    def with_args(self: SameEngine, args: Sequence[str]) -> SameEngine:
        """Return the same engine with these flags. Raises `UsageError` if one is malformed."""
        engine = dataclasses.replace(self, options=self.command_line.public_options(args))
        _ = engine.flags  # parse them at once
        return engine

    @property
    @abc.abstractmethod
    def flags(self) -> ParsedFlags | None:
        """`options`, as this version understands them."""

    @property
    def refused_flags(self) -> list[str]:
        """Why its argument parser would exit with the given flags."""
        if self.flags is None or not (self.flags.unknown or self.flags.rejected):
            return []
        return self.flags.refusals(self.other_command_lines())

    def other_command_lines(self) -> list[CommandLine]:
        """Return those of the other engines, whose flags a user may have given to this one."""
        return []

    @property
    def args(self) -> tuple[str, ...] | None:
        """The given server's flags, without keys. None if it will be started with whatever the adapter needs."""
        return self.flags.argv if self.flags else None

    @property
    def quantization(self) -> str | None:
        """The method by which a flag makes it quantize the base model."""
        return self.flags.quantization if self.flags else None

    @property
    def prompt_options(self) -> PromptOptions | None:
        """How the given server makes its prompts. None if it will be started with whatever the adapter needs."""
        return PromptOptions() if self.flags else None

    @property
    def accepts_both_expert_layouts(self) -> bool:
        return False

    @property
    def under_load(self) -> UnderLoad:
        return UnderLoad()

    @abc.abstractmethod
    def layout(self, base: BaseModel, *, pooling: bool = False) -> Layout | None:
        """Return its layers for this model, or None if they are not known. With `pooling`, it classifies or embeds."""

    @property
    def needs_transformers_4(self) -> bool:
        """Whether it cannot be installed together with transformers 5."""
        return False

    def absent_projections(self, layer_map: LayerMap, parent: str, present: Collection[str]) -> list[str]:
        """Return the projections of `parent` that also need LoRA, because it joins them with the `present` ones."""
        return []

    def serves_embedding_rows(self, base: BaseModel, rows: int) -> bool:
        """Whether it serves an adapter that was trained with this many rows in the embedding."""
        return rows == base.vocab_size

    def as_read(self, adapter: Adapter) -> Adapter:
        """Return the adapter with the usual name for each tensor that this engine understands under another."""
        return adapter

    def passes_over(self, key: str) -> bool:
        """Whether it loads an adapter that has this whole weight, and leaves the weight unused."""
        return False

    def followed_settings(self, overrides: Mapping[str, Any]) -> set[str]:
        """Return the settings among these changes to a model's config that it is known to follow."""
        return set()

    def supports_quantization(self, method: str) -> bool:
        return False

    def may_end_server(self, layer_map: LayerMap) -> bool:
        """Whether a request for this adapter could end the server, although no error was found in it."""
        return False
