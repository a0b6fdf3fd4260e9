"""What each SGLang version does on each architecture. `make facts-sglang` records the files in `facts/`."""

from functools import cache
from pathlib import Path

import msgspec
from packaging.version import Version

from servable_lora.engines.command_line import Flag
from servable_lora.engines.sglang.layers import SglangLayout

_FOLDER = Path(__file__).parent / "facts"

KNOWN_VERSIONS = sorted(Version(path.stem) for path in _FOLDER.glob("*.json"))


class _Release(msgspec.Struct, frozen=True):
    architectures: dict[str, SglangLayout]


def nearest_known(version: Version) -> Version | None:
    """Its own record, or else the one before. None for a version that is older than all records."""
    return next((known for known in reversed(KNOWN_VERSIONS) if known.release <= version.release), None)


@cache
def flags(known: Version) -> dict[str, Flag]:
    return msgspec.json.decode((_FOLDER / "flags" / f"{known}.json").read_bytes(), type=dict[str, Flag])


@cache
def layouts(known: Version) -> dict[str, SglangLayout]:
    found = msgspec.json.decode((_FOLDER / f"{known}.json").read_bytes(), type=_Release).architectures
    return {name: msgspec.structs.replace(each, skips_others=known.major >= 1) for name, each in found.items()}
