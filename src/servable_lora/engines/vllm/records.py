"""What each vLLM version does on each architecture. `make facts` records the files in `facts/`."""

from functools import cache
from pathlib import Path
from typing import Literal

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


Condition = Literal[
    "experts",  # the model has some
    "multimodal",
    "lm_head",  # it is prepared for LoRA
    "lm_head_in_targets",  # --lora-target-modules is not given, or has it
    "towers",  # they are prepared for LoRA
    "tensor_parallel",
    "data_parallel",
    "expert_parallel",
]


class Trial(msgspec.Struct, frozen=True):
    """What went wrong when the steps of a start were taken with LoRA on, and adapters were then loaded."""

    stops_start: dict[str, str] = {}
    """The layers on which the profile run's dummy adapter fails, each with the type of the error."""
    not_loaded: dict[str, list[list[str]]] = {}
    """For each layer, the choices of its parts on which an adapter cannot be loaded."""
    wraps_encoder: bool = False
    """Whether a vision or audio encoder gets LoRA layers as if it were a part of the language model."""


class Refusal(msgspec.Struct, frozen=True):
    """A flag that vLLM's argument checks refuse only together with LoRA."""

    option: list[str]
    """The flag, and its value if only that value is refused."""
    when: list[Condition]
    message: str


class Architecture(msgspec.Struct, frozen=True):
    lora: bool | None
    """Whether it supports LoRA, or None if its class could not be imported."""
    transformers_backend: bool = False
    draft: bool = False
    """Whether it only proposes tokens for speculative decoding, which takes no adapter."""
    layout: Layout | None = None
    """Which of its layers get LoRA, or None if the model could not be built."""
    trial: Trial | None = None
    default_rope_theta: float | None = None
    """The value that transformers 4 takes if a config has no `rope_theta`."""


class Release(msgspec.Struct, frozen=True):
    quantizations: list[str]
    architectures: dict[str, msgspec.Raw]
    transformers: str = ""
    """The versions of transformers that it requires."""
    refusals: list[Refusal] = []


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
