"""The copies that a server is given. It reads an adapter's folder again and again, so that must never change."""

import contextlib
import itertools
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from servable_lora.artifacts.copying import copy_files
from servable_lora.artifacts.deployment_history import HistoryEntry, read_entry, write_entry
from servable_lora.artifacts.folder_names import (
    COPIES_FOLDER,
    copy_of,
    enclosing_checkpoint,
    guarding_paths,
    is_download,
    plain_name,
    run_folder,
    short_hash,
)
from servable_lora.artifacts.manifest import MANIFEST_FILE, PUBLISHED_LAST, Manifest, read_manifest
from servable_lora.errors import ReadError, UsageError
from servable_lora.formats import tokenizer_files
from servable_lora.formats.scanning import digest
from servable_lora.rules import Check
from servable_lora.storage import atomic, temporary
from servable_lora.storage.free_names import NumberedNames
from servable_lora.storage.object_storage import url_of
from servable_lora.storage.paths import make_cache_folder
from servable_lora.storage.permissions import close_like, is_as_open_as, no_more_open_than
from servable_lora.storage.store import LocalStore
from servable_lora.text import printable
from servable_lora.workflows.reporting import manifest_of, reports_of


def versioned_name(name: str, check: Check) -> str:
    return f"{name}-{short_hash(check.adapter.files)}"


def origin(folder: Path) -> str:
    """Return where an adapter has come from, as text for people. A copy of a copy has come from the same place."""
    entry = read_entry(folder)
    if entry:
        return entry.run
    return printable(url_of(folder) or str(folder.resolve()))


def usual_place(folder: Path, *, inside_run: bool) -> Path:
    """Return the default folder for the copies of an adapter.

    It is beside the run's folder, so that the copies outlive the run. A server that mounts only the run needs them
    inside it.
    """
    if copy_of(folder):
        return folder.parent
    if is_download(folder):
        return make_cache_folder() / COPIES_FOLDER

    run = run_folder(enclosing_checkpoint(folder) or folder)
    is_beside = not inside_run and os.access(run.parent, os.W_OK) and not os.path.ismount(run)
    if is_beside:
        return run.parent / COPIES_FOLDER
    return run / COPIES_FOLDER


class Copies(NamedTuple):
    """The copies of one adapter: `NAME-HASH`, `NAME-HASH.2` and so on."""

    place: Path
    versioned_name: str
    check: Check

    def find(self) -> Path | None:
        """Return a copy that can be used again, if there is one."""
        return next(self._usable(), None)

    def without_history(self) -> Path:
        """Find or add a copy that no deployment has given a name, for a server that has no part in its history."""
        for folder in self._usable():
            entry = read_entry(folder)
            if entry is None or entry.since is None:
                return folder
        return self.add()

    def _usable(self) -> Iterator[Path]:
        for name in itertools.takewhile(self._is_taken, self._names):
            folder = self.place / name
            if (folder / MANIFEST_FILE).is_file() and self._has_usual_permissions(folder) and self._is_same(folder):
                yield folder

    def _has_usual_permissions(self, folder: Path) -> bool:
        """Whether the copy is as open as a new one would be. The source's permissions may have changed since."""
        with temporary.hidden_folder(self.place) as new_folder:
            try:
                close_like(guarding_paths(self.check.folder, self._files()), new_folder)
            except OSError:  # no new copy can be made here
                return True
            return new_folder.stat().st_mode == folder.stat().st_mode

    def _files(self) -> set[str]:
        files = set(self.check.adapter.files)
        if self.check.facts.prompt is None:
            files.update(name for name in tokenizer_files.FILES if (self.check.folder / name).is_file())
        return files

    def includes(self, path: str) -> bool:
        """Whether the path is one of the copies. Only the name counts, so this also works for a server's path."""
        folder_name = path.rpartition("/")[2]
        return bool(re.fullmatch(rf"{re.escape(self._names.stem)}(\.\d+)?", folder_name))

    def add(self) -> Path:
        """Copy the adapter to a folder that did not exist before. Raises `OSError`."""
        source = self.check.folder
        if not source.name.startswith(temporary.PREFIX):  # as the callback's is, whose process may have ended
            temporary.remove_abandoned(self.place)

        files = self._files()
        weights = self.check.adapter.weights_file
        name = self._names.free_name(self._is_taken)
        with LocalStore(self.place).publish(name, PUBLISHED_LAST) as stage:
            with no_more_open_than(guarding_paths(source, files), stage):
                copy_files(source, files - {weights}, stage, self._manifest())
            if weights and not self._share_weights(weights, stage):
                with no_more_open_than(guarding_paths(source, files), stage):
                    copy_files(source, [weights], stage)
            write_entry(stage, HistoryEntry(origin(source)))
            if not self._is_same(stage):
                raise OSError("its files changed after they were checked")
        return self.place / name

    def _share_weights(self, weights: str, stage: Path) -> bool:
        """Make a hard link to the same weights in an earlier copy, and return whether there is one.

        Each switch needs a folder with a new path, but not new bytes. A link has the permissions of its original, so
        those must be the ones that a new file would get.
        """
        wanted = self.check.adapter.files[weights]
        usual = stage / MANIFEST_FILE
        for earlier in self.place.glob(f"*-{short_hash(self.check.adapter.files)}*/{weights}"):
            with contextlib.suppress(OSError, ReadError):
                if copy_of(earlier.parent) and is_as_open_as(earlier, usual) and digest(earlier) == wanted:
                    os.link(earlier, stage / weights)
                    return True
        return False

    @property
    def _names(self) -> NumberedNames:
        return NumberedNames(plain_name(self.versioned_name), ".")

    def _is_taken(self, name: str) -> bool:
        return os.path.lexists(self.place / name)

    def _is_same(self, folder: Path) -> bool:
        files = self.check.adapter.files
        return all((folder / name).is_file() and digest(folder / name) == files[name] for name in files)

    def _manifest(self) -> Manifest:
        """Return the manifest for a copy.

        It gets the probe, so that `audit` can also compare an adapter that was trained without the callback.
        """
        own = None
        if not self.check.facts.manifest_error:
            own = read_manifest(self.check.folder)
        if own is None or own.files != self.check.adapter.files:
            return manifest_of([self.check], reports_of([self.check]), for_copy=True)
        return msgspec.structs.replace(own, probe=self.check.facts.probe)


def lasting_copy(name: str, check: Check) -> Path:
    """Return a copy from which to serve the adapter. It goes to the cache if the run's folder is read-only."""
    failure: Exception | None = None
    usual = usual_place(check.folder.resolve(), inside_run=False)
    for use_cache in (False, True):
        try:
            place = usual
            if use_cache:
                place = make_cache_folder() / COPIES_FOLDER
            versions = Copies(place, versioned_name(name, check), check)
            copy = versions.without_history()
            _note_in_command(copy)
            return copy
        except (OSError, ReadError) as error:
            failure = error
    raise UsageError(
        f"{check.folder} could be deleted or saved again while it is served, and it could not be copied ({failure}). "
        "Put the path of a folder with room in SERVABLE_LORA_CACHE."
    )


def note_servers(copy: Path, urls: Iterable[str]) -> None:
    """Record that these servers may need the copy, so that `prune` keeps it unless it has asked them."""
    entry = read_entry(copy)
    if entry is None:
        return
    servers = tuple(dict.fromkeys([*entry.servers, *urls]))
    if servers != entry.servers:
        with contextlib.suppress(OSError):
            write_entry(copy, msgspec.structs.replace(entry, servers=servers))


def _note_in_command(copy: Path) -> None:
    entry = read_entry(copy) or HistoryEntry(origin(copy))
    if not entry.is_in_command:
        with contextlib.suppress(OSError):  # whoever may not write there cannot remove it either
            write_entry(copy, msgspec.structs.replace(entry, is_in_command=True))


def remove(copy: Path) -> None:
    shutil.rmtree(copy, ignore_errors=True)
    with atomic.unless_unsupported():
        if copy.parent.name == COPIES_FOLDER:
            copy.parent.rmdir()  # if that was the only one
