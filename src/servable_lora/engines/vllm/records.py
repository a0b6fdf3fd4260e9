"""What each vLLM version does on each architecture. `make facts` records the files in `facts/`."""

from functools import cache
from pathlib import Path

import msgspec
from packaging.version import Version

from servable_lora.artifacts.layout import Layout

_FOLDER = Path(__file__).parent / "facts"

KNOWN_VERSIONS = sorted(Version(path.stem) for path in _FOLDER.glob("*.json"))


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
