"""What each vLLM version does on each architecture. `make facts` records the files in `facts/`."""

from functools import cache
from pathlib import Path

import msgspec
from packaging.version import Version

from servable_lora.artifacts.layout import Layout
from servable_lora.engines.record_files import decode, flags_file, releases_in
from servable_lora.formats.command_line import Flag
from servable_lora.storage.paths import cache_folder

SHIPPED = releases_in(Path(__file__).parent / "facts")
OWN_FOLDER = cache_folder() / "records" / "vllm"
"""The folder to which `servable-lora record` writes the user's own records."""
_FILES = releases_in(OWN_FOLDER) | SHIPPED

KNOWN_VERSIONS = sorted(_FILES)


class Architecture(msgspec.Struct, frozen=True):
    lora: bool | None
    """Whether it supports LoRA, or None if its class could not be imported."""
    transformers_backend: bool = False
    draft: bool = False
    """Whether it only proposes tokens for speculative decoding, which takes no adapter."""
    layout: Layout | None = None
    """Which of its layers get LoRA, or None if the model could not be built."""


class Release(msgspec.Struct, frozen=True):
    quantizations: list[str]
    architectures: dict[str, msgspec.Raw]


@cache
def flags(known: Version) -> dict[str, Flag]:
    return decode(flags_file(_FILES[known]), dict[str, Flag])


@cache
def release(known: Version) -> Release:
    return decode(_FILES[known], Release)


@cache
def architecture(known: Version, name: str) -> Architecture | None:
    raw = release(known).architectures.get(name)
    if raw is None:
        return None
    return decode(_FILES[known], Architecture, raw)
