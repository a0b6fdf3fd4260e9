"""What each vLLM version does on each architecture. `make facts` records the files in `facts/`."""

from functools import cache
from pathlib import Path

import msgspec
from packaging.version import Version

from servable_lora.artifacts.layout import Layout
from servable_lora.engines.command_line import Flag
from servable_lora.engines.record_files import decode, flags_file, releases_in
from servable_lora.storage.paths import cache_folder

SHIPPED = releases_in(Path(__file__).parent / "facts")
OWN_FOLDER = cache_folder() / "records" / "vllm"
"""For `servable-lora record`."""
_FILES = releases_in(OWN_FOLDER) | SHIPPED

KNOWN_VERSIONS = sorted(_FILES)


class Architecture(msgspec.Struct, frozen=True):
    lora: bool | None
    """None where its class could not be imported."""
    transformers_backend: bool = False
    draft: bool = False
    """Whether it only proposes tokens for speculative decoding, which takes no adapter."""
    layout: Layout | None = None
    """None where the model could not be built."""


class Release(msgspec.Struct, frozen=True):
    quantizations: list[str]
    architectures: dict[str, msgspec.Raw]


def nearest_known(version: Version) -> Version | None:
    """The record of its minor release, or else the one before. None for a version that is older than all records."""
    if version.release < KNOWN_VERSIONS[0].release:
        return None
    return next(known for known in reversed(KNOWN_VERSIONS) if known.release[:2] <= version.release[:2])


def other_side(version: Version) -> Version | None:
    """For a version between two records, the one that `nearest_known` does not give."""
    known = nearest_known(version)
    if known is None or (known.release[:2] == version.release[:2] and known.release <= version.release):
        return None
    place = KNOWN_VERSIONS.index(known) + (1 if known.release < version.release else -1)
    return KNOWN_VERSIONS[place] if place < len(KNOWN_VERSIONS) else None


@cache
def flags(known: Version) -> dict[str, Flag]:
    return decode(flags_file(_FILES[known]), dict[str, Flag])


@cache
def release(known: Version) -> Release:
    return decode(_FILES[known], Release)


@cache
def architecture(known: Version, name: str) -> Architecture | None:
    raw = release(known).architectures.get(name)
    return None if raw is None else decode(_FILES[known], Architecture, raw)
