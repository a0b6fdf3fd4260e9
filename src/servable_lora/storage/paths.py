"""Paths as users type them."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from servable_lora.errors import UsageError

StrPath = str | os.PathLike[str]


def expanded(path: StrPath) -> Path:
    """Return the path with `~` replaced by the home folder. `Path.expanduser` would raise on an unknown user."""
    names_a_bucket = Path(path).parts[:1] in (("s3:",), ("gs:",))
    if names_a_bucket and not isinstance(path, str):
        raise UsageError(f"{path} is a Path, which drops a slash of s3:// and gs://. Give a bucket's URL as text.")
    return Path(os.path.expanduser(path))  # noqa: PTH111


def cache_folder() -> Path:
    """Return the cache folder.

    It holds downloads from buckets, the copies that the resolver serves, and the user's own records of vLLM.
    """
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "servable-lora")
    return expanded(os.environ.get("SERVABLE_LORA_CACHE") or usual).absolute()


def make_cache_folder() -> Path:
    """Create the cache folder for its owner alone, because a bucket may be private.

    An existing folder that SERVABLE_LORA_CACHE names keeps its mode.
    """
    folder = cache_folder()
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if not os.environ.get("SERVABLE_LORA_CACHE"):
        with contextlib.suppress(OSError):  # it may be read-only, or another user's
            folder.chmod(0o700)
    return folder


def as_names(argument: str, given: Sequence[StrPath] | StrPath | None) -> tuple[str, ...]:
    """Return folders or Hub ids as a tuple of strings. The user may give None, a single one, or a list."""
    if given is None:
        return ()

    names = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(name, str | os.PathLike) and os.fspath(name) for name in names):
        raise UsageError(f"{argument} is {given!r}. It must be a list of folders or Hub ids.")
    return tuple(str(name) for name in names)
