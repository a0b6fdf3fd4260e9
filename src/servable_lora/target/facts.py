"""What each vLLM version does on each architecture. `make facts` records the files in `facts/`."""

import re
from functools import cache, cached_property
from pathlib import Path
from typing import Literal

import msgspec
from packaging.version import Version

from servable_lora.model import keys

_FOLDER = Path(__file__).parent / "facts"

KNOWN_VERSIONS = sorted(Version(path.stem) for path in _FOLDER.glob("*.json"))

Fate = Literal["applied", "embedding", "tower", "experts", "ignored", "rejected"]
"""What vLLM does with LoRA on a layer. Whether it applies `embedding`, `tower` and `experts` can depend on a flag."""


class ExpertLayout(msgspec.Struct, frozen=True):
    modules: list[str]
    fused: bool = False
    """Whether vLLM by default takes one pair for all of a layer's experts, and not one for each."""
    parts: list[str] = []
    """One expert's projections. Empty if no flag makes vLLM take a pair for each."""


class Layout(msgspec.Struct, frozen=True, dict=True):
    """An architecture's layers, as vLLM names them, with `*` for a layer's number."""

    modules: dict[Fate, list[str]]
    renames: list[tuple[str, str, int]] = []
    """The pattern, replacement and count of each `re.sub` that vLLM applies to a key."""
    packed: dict[str, list[str]] = {}
    """The layers that vLLM joins into one, by the last part of their names."""
    when_tied: dict[str, Fate | None] = {}
    """What changes if the base ties its output layer to its embedding."""
    text_prefix: str | None = None
    """Where a multimodal model keeps its language model, in versions that look there for text-only names."""
    experts: ExpertLayout | None = None

    def served_name(self, module: str) -> str:
        """The layer that vLLM takes a name from an adapter or a checkpoint to mean, whether or not it exists."""
        key = f"{module}.lora_A.weight"
        for pattern, replacement, count in self._renames:
            key = pattern.sub(replacement, key, count)
        name = key.removesuffix(".lora_A.weight")
        if self.text_prefix is None:
            return name
        # vllm/lora/model_manager.py, `_get_text_lora_names` (from 0.33)
        candidates = (name, self.text_prefix + name, self.text_prefix + name.removeprefix("model."))
        return next((candidate for candidate in candidates if self.fate(candidate)), name)

    def fate(self, served_name: str, *, tied: bool = False) -> Fate | None:
        if layer := keys.expert_layer(served_name):
            return "experts" if self.experts and keys.any_layer(layer) in self.experts.modules else None
        name = keys.any_layer(served_name)
        return self.when_tied[name] if tied and name in self.when_tied else self._fates.get(name)

    @cached_property
    def _fates(self) -> dict[str, Fate]:
        return {name: fate for fate, names in self.modules.items() for name in names}

    @cached_property
    def _renames(self) -> list[tuple[re.Pattern[str], str, int]]:
        return [(re.compile(pattern), replacement, count) for pattern, replacement, count in self.renames]


class Architecture(msgspec.Struct, frozen=True):
    lora: bool | None
    """None where its class could not be imported."""
    transformers_backend: bool = False
    layout: Layout | None = None
    """None where the model could not be built."""


class Release(msgspec.Struct, frozen=True):
    quantizations: list[str]
    architectures: dict[str, msgspec.Raw]


def nearest_known(version: Version) -> Version | None:
    """The newest recorded version that is not later than `version`."""
    return next((known for known in reversed(KNOWN_VERSIONS) if known.release <= version.release), None)


@cache
def release(known: Version) -> Release:
    return msgspec.json.decode((_FOLDER / f"{known}.json").read_bytes(), type=Release)


@cache
def architecture(known: Version, name: str) -> Architecture | None:
    raw = release(known).architectures.get(name)
    return None if raw is None else msgspec.json.decode(raw, type=Architecture)
