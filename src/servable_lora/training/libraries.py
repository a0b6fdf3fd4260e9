"""The versions that a manifest records."""

import contextlib
import platform
import sys
from importlib import metadata

_LIBRARIES = ("torch", "transformers", "peft", "accelerate", "trl", "deepspeed", "llamafactory", "bitsandbytes")


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("servable-lora", *(name for name in _LIBRARIES if name in sys.modules)):
        with contextlib.suppress(metadata.PackageNotFoundError):  # it is run from a source folder
            versions[name] = metadata.version(name)
    return versions
