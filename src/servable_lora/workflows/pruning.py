"""`prune`: remove the copies and the downloads that no server needs any more."""

import collections
import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from servable_lora.artifacts.deployment_history import read_entry
from servable_lora.artifacts.folder_names import COPIES_FOLDER, COPY_NAME, copy_of, plain_name, without_number
from servable_lora.engines.choice import EngineChoices
from servable_lora.errors import NotRunError, UsageError
from servable_lora.smoke.server_session import Clock, ServerSession
from servable_lora.storage import temporary
from servable_lora.storage.object_storage import DOWNLOAD_NAME, OBJECTS_FOLDER, SNAPSHOTS_FOLDER
from servable_lora.storage.paths import StrPath, cache_folder, expanded
from servable_lora.workflows import deployment_lock
from servable_lora.workflows.deploying import check_destination
from servable_lora.workflows.switching import Spelling

NEW_SECONDS = 3600
"""What is younger than this may belong to a deployment or a download that is still running."""


class Item(msgspec.Struct, frozen=True):
    """A copy of an adapter, a folder of downloaded files, or one such file."""

    path: str
    kept_because: str | None = None


class Pruning(msgspec.Struct, frozen=True):
    items: tuple[Item, ...] = ()
    freed_bytes: int = 0
    """The space that removing gives. Files that are shared with what is kept do not count."""
    is_done: bool = False
    error: str | None = None
    """Why a server could not be asked. Nothing is removed then."""

    @property
    def unneeded(self) -> list[Path]:
        return [Path(item.path) for item in self.items if item.kept_because is None]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {"schema_version": 1, **json.loads(json.dumps(msgspec.to_builtins(self)))}


def prune(
    folders: Sequence[StrPath],
    servers: Sequence[str],
    *,
    keep: int,
    everything_else: bool,
    timeout: float,
    confirm: Callable[[Pruning], bool],
) -> Pruning:
    """Find what is no longer needed, and remove it if `confirm` agrees.

    Args:
        folders: Folders of copies. Those of the copies that the servers list, and the cache, are always looked at.
        servers: The servers whose adapters must stay.
        keep: How many times `rollback` must still work for each name.
        everything_else: Also remove the copies that another server or a printed command may need.
        timeout: The seconds that each server gets.
        confirm: Is shown what would be removed, before anything is.
    """
    urls = []
    if servers:
        urls = check_destination(list(servers), name=None, server_path=None, copy_to=None, timeout=timeout)
    elif not everything_else:
        raise UsageError("Name each server that reads these folders with --server, or pass --all if there is none.")
    places = [expanded(folder).resolve() for folder in folders]
    for place in places:
        if not place.is_dir():
            raise UsageError(f"{place} is not a folder. Pass the one that holds the copies, such as runs/_deployed.")

    def look() -> Pruning:
        listed = {url: _listed_paths(url, timeout) for url in urls}
        return _Needs(places, listed, keep, everything_else).plan()

    try:
        shown = look()
        if not confirm(shown):
            return shown
        with contextlib.ExitStack() as locks:
            for name in sorted(set(filter(None, map(copy_of, shown.unneeded)))):
                locks.enter_context(deployment_lock.in_turn(name, urls, timeout))
            return _remove(look(), set(shown.unneeded))  # a deployment may have been made while the user read the list
    except NotRunError as error:
        return Pruning(error=f"{error.detail} {error.remedy}")


def _listed_paths(url: str, timeout: float) -> dict[str, str]:
    """Return the folder of each of the server's names."""
    session = ServerSession(url, EngineChoices(), Clock(timeout))
    with session.step():
        session.connect()
        return {name: Spelling.of(path).folder for name, path in session.client.adapters().items()}


def _with_target(path: str) -> set[Path]:
    """Return a server's path, and where it leads on this machine, since it may go through a link."""
    if not PurePosixPath(path).is_absolute() or "\0" in path:
        return {Path(path)}
    return {Path(path), Path(os.path.realpath(path))}


class _Needs:
    """Why each folder must stay. Folders are matched by their names, because a server may see them through a mount."""

    def __init__(self, places: list[Path], listed: dict[str, dict[str, str]], keep: int, everything_else: bool) -> None:
        self._urls = set(listed)
        self._everything_else = everything_else
        self._reasons: dict[str, str] = {}
        self._unknown_histories: dict[str, str] = {}
        """By an adapter's name, the copy whose history could not be read."""

        served = []
        for url, paths in listed.items():
            for name, path in paths.items():
                served += [(url, name, folder) for folder in _with_target(path)]

        self._places = [*places, cache_folder() / COPIES_FOLDER]
        for url, _, folder in served:
            if copy_of(folder):
                self._places.append(folder.resolve().parent)
            for part in folder.parts:
                self._reasons[part] = f"{url} lists it"
        for url, name, folder in served:
            is_versioned_name = without_number(folder).name == plain_name(name)
            if not is_versioned_name:  # which is never rolled back
                self._keep_ways_back(url, folder.name, keep)

    def plan(self) -> Pruning:
        items = []
        for place in dict.fromkeys(place.resolve() for place in self._places):
            for folder in _entries(place):
                name = copy_of(folder)
                if name:
                    items.append(Item(str(folder), self._reason_for(folder) or self._reason_for_copy(folder, name)))
        for folder in _downloads(SNAPSHOTS_FOLDER):
            items.append(Item(str(folder), self._reason_for(folder)))

        links = _links_under(Pruning(tuple(items)).unneeded)
        for file in _downloads(OBJECTS_FOLDER):
            status = file.lstat()
            is_used_elsewhere = status.st_nlink > 1 + links[_identity(status)]
            if not is_used_elsewhere:
                items.append(Item(str(file), self._reason_for(file)))
        return _with_size(Pruning(tuple(items)))

    def _keep_ways_back(self, url: str, folder_name: str, steps: int) -> None:
        match = COPY_NAME.fullmatch(folder_name)
        if match is None:
            return
        found = [place / folder_name for place in self._places if copy_of(place / folder_name)]
        if not found:
            self._unknown_histories[match[1]] = folder_name

        seen = set()
        for _ in range(steps):
            seen.update(found)
            found = [earlier for copy in found for earlier in self._ways_back(url, copy) if earlier not in seen]
            for earlier in found:
                self._reasons.setdefault(earlier.name, f"`rollback` on {url} can return to it")
            if not found:
                return

    def _ways_back(self, url: str, copy: Path) -> list[Path]:
        """Return where the copy before this one may be. If the URL is not in the history, every server's counts."""
        entry = read_entry(copy)
        if entry is None:
            return []
        ways = [entry.previous[url]] if url in entry.previous else list(entry.previous.values())

        folders = []
        for way in filter(None, ways):
            earlier = Path(way.here)
            folders += [earlier, copy.parent / earlier.name]  # the folder of copies may have moved
        return list(dict.fromkeys(folders))

    def _reason_for(self, path: Path) -> str | None:
        if path.name in self._reasons:
            return self._reasons[path.name]
        if time.time() - path.lstat().st_ctime < NEW_SECONDS:
            return "it is less than an hour old"
        return None

    def _reason_for_copy(self, copy: Path, name: str) -> str | None:
        if name in self._unknown_histories:
            return f"`rollback` may need it, and the history in {self._unknown_histories[name]} was not found"
        entry = read_entry(copy)
        if self._everything_else:
            return None
        if entry and entry.is_in_command:
            return "a command from `serve` names it"
        if entry is None or not entry.servers:
            return "nothing says which servers it was deployed to"
        others = sorted(set(entry.servers) - self._urls)
        if others:
            return f"it was deployed to {others[0]}, which was not asked"
        return None


def _entries(folder: Path) -> list[Path]:
    """Return what is in the folder, without links and unfinished work."""
    if not folder.is_dir():
        return []
    return sorted(path for path in folder.iterdir() if not path.is_symlink() and not path.name.startswith("."))


def _downloads(kind: str) -> list[Path]:
    """The user may have named a folder as the cache that has other files too."""
    return [path for path in _entries(cache_folder() / kind) if DOWNLOAD_NAME.fullmatch(path.name)]


def _statuses(paths: Sequence[Path]) -> Iterator[os.stat_result]:
    for path in paths:
        for file in (path, *path.rglob("*")):
            if file.is_file():
                yield file.lstat()


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _links_under(paths: Sequence[Path]) -> collections.Counter[tuple[int, int]]:
    """Count how many of each file's hard links are under these paths."""
    return collections.Counter(map(_identity, _statuses(paths)))


def _with_size(pruning: Pruning) -> Pruning:
    links = _links_under(pruning.unneeded)
    sizes = {}
    for status in _statuses(pruning.unneeded):
        if links[_identity(status)] >= status.st_nlink:
            sizes[_identity(status)] = status.st_size
    return msgspec.structs.replace(pruning, freed_bytes=sum(sizes.values()))


def _remove(now: Pruning, agreed: set[Path]) -> Pruning:
    items = []
    for item in now.items:
        if item.kept_because is None and Path(item.path) not in agreed:
            item = Item(item.path, "it was still needed when the list was shown")
        items.append(item)

    result = _with_size(Pruning(tuple(items), is_done=True))
    for path in result.unneeded:
        temporary.remove_abandoned(path.parent)
        hidden = path.rename(path.with_name(temporary.temporary_name()))  # an interrupt leaves no half of it in view
        temporary.remove(hidden)
    return result
