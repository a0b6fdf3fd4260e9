"""Finding, on this machine, the adapter that a server has loaded from some path."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from servable_lora.artifacts.adapter import holds_adapter
from servable_lora.artifacts.discovery import Location, locate_last, look
from servable_lora.artifacts.folder_names import step_of
from servable_lora.artifacts.lora_config import CONFIG_FILE
from servable_lora.errors import UsageError
from servable_lora.storage import hub
from servable_lora.storage.paths import StrPath, expanded


def find_served(name: str, path: str, root: Path | None) -> Location | None:
    """Return where this machine has the adapter that the server has loaded from `path`."""
    folder = folder_at(path, root)
    if folder:
        with contextlib.suppress(OSError, ValueError):
            return location_of(folder)
    with contextlib.suppress(UsageError, ValueError):
        return _find_by_name(name, path, root)
    return None


def folder_at(path: str, root: Path | None) -> Path | None:
    """Do the same by the path alone."""
    for folder in _candidates(path, root):
        with contextlib.suppress(OSError, ValueError):
            if holds_adapter(folder):
                return folder
    return None


def adapters_root(adapters: StrPath | None) -> Path | None:
    """Check the value of `--adapters`."""
    if adapters is None:
        return None
    root = expanded(adapters)
    if not os.path.isdir(root):  # noqa: PTH112
        raise UsageError(f"{adapters} is not a folder. Pass the one that holds the server's adapters with --adapters.")
    return root


def location_of(folder: Path) -> Location:
    """Return this very folder, because the server reads it whatever a manifest there points to."""
    location = look(folder, (), None)
    if location.folder == folder:
        return location
    return Location(folder, folder, step=location.step)


def _find_by_name(name: str, path: str, root: Path | None) -> Location | None:
    """Look for the adapter in the folder under `root` that has its name."""
    # Other files must not stand in for a folder that has gone, as an old checkpoint has.
    may_be_gone = step_of(Path(path)) is not None or os.path.isdir(Path(path).parent)  # noqa: PTH112
    if root is None or may_be_gone or ".." in PurePosixPath(name).parts:
        return None

    location = locate_last(root / name.lstrip("/"), or_checkpoint=False)
    if holds_adapter(location.folder):
        return location
    return None


def _candidates(path: str, root: Path | None) -> Iterator[Path]:
    """Yield the local folders that may hold the adapter, the most specific first."""
    parts = PurePosixPath(path.lstrip("/")).parts
    if root and ".." not in parts:
        for start in range(min(len(parts), 64)):
            yield root.joinpath(*parts[start:])
    if parts:
        yield Path(path)

    snapshot = hub.cached(path, None, CONFIG_FILE)
    if snapshot:
        yield snapshot
    if root:
        root_name = root.resolve().name
        if not parts or parts[-1] == root_name:
            yield root
