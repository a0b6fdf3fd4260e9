"""The version of the engine that a verdict is for."""

from typing import Literal

from packaging.version import InvalidVersion, Version

from servable_lora.errors import UsageError

VersionSource = Literal["given", "smoke", "manifest", "installed", "newest"]


def installed_version(distribution: str) -> str:
    from importlib import metadata  # importing it takes a tenth of a short run

    return metadata.version(distribution)


def parse_version(text: str, engine: str = "the engine", example: str = "0.35.0") -> Version:
    """Parse a version of at least two numbers, and give it three."""
    try:
        version = Version(text) if isinstance(text, str) else None
    except InvalidVersion:
        version = None
    if version is None or len(version.release) < 2:
        raise UsageError(f'{text!r} is not a version of {engine}. Give it as text, such as "{example}".')
    if str(version) == f"{version.major}.{version.minor}":
        return Version(f"{version}.0")
    return version
