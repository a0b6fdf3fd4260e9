"""What each SGLang version does on each architecture. `make facts-sglang` records the files in `facts/`."""

from functools import cache
from pathlib import Path

import msgspec
from packaging.version import Version

from servable_lora.engines.record_files import decode, flags_file, releases_in
from servable_lora.engines.sglang.layers import SglangLayout
from servable_lora.formats.command_line import Flag
from servable_lora.storage.paths import cache_folder

SHIPPED = releases_in(Path(__file__).parent / "facts")
OWN_FOLDER = cache_folder() / "records" / "sglang"
"""The folder to which `servable-lora record` writes the user's own records."""
_FILES = releases_in(OWN_FOLDER) | SHIPPED

KNOWN_VERSIONS = sorted(_FILES)


class _Release(msgspec.Struct, frozen=True):
    architectures: dict[str, SglangLayout]


@cache
def flags(known: Version) -> dict[str, Flag]:
    return decode(flags_file(_FILES[known]), dict[str, Flag])


@cache
def layouts(known: Version) -> dict[str, SglangLayout]:
    recorded = decode(_FILES[known], _Release).architectures
    skips_others = known.major >= 1
    return {name: msgspec.structs.replace(layout, skips_others=skips_others) for name, layout in recorded.items()}
