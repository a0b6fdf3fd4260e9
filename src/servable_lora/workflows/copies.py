"""The copies that a server is given. It reads an adapter's folder again and again, so that must never change."""

import itertools
import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import msgspec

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
from servable_lora.artifacts.manifest import MANIFEST_FILE, PUBLISHED_LAST, Manifest, read_manifest, write_manifest
from servable_lora.engines.protocol import Check
from servable_lora.errors import ReadError, UsageError
from servable_lora.formats import tokenizer_files
from servable_lora.formats.scanning import digest
from servable_lora.storage import atomic, temporary
from servable_lora.storage.paths import make_cache_folder
from servable_lora.storage.permissions import no_more_open_than
from servable_lora.storage.store import LocalStore
from servable_lora.workflows.reporting import manifest_of, reports_of


def versioned_name(name: str, check: Check) -> str:
    return f"{name}-{short_hash(check.adapter.files)}"


def usual_place(folder: Path, *, inside_run: bool) -> Path:
    """Beside the run's folder, so that the copies outlive it. A server that mounts only the run needs them inside."""
    if copy_of(folder):
        return folder.parent
    if is_download(folder):
        return make_cache_folder() / COPIES_FOLDER
    run = run_folder(enclosing_checkpoint(folder) or folder)
    is_beside = not inside_run and os.access(run.parent, os.W_OK) and not os.path.ismount(run)
    return (run.parent if is_beside else run) / COPIES_FOLDER


class Copies(NamedTuple):
    """Those of one adapter: `NAME-HASH`, `NAME-HASH.2` and so on."""

    place: Path
    versioned_name: str
    check: Check

    def find(self) -> Path | None:
        """One that is whole."""
        folders = itertools.takewhile(Path.exists, map(self._folder, itertools.count(1)))
        return next((each for each in folders if (each / MANIFEST_FILE).is_file() and self._is_same(each)), None)

    def includes(self, path: str) -> bool:
        """By its name alone, which also holds for a server's view of it."""
        return bool(re.fullmatch(rf"{re.escape(self._folder(1).name)}(\.\d+)?", path.rpartition("/")[2]))

    def add(self) -> Path:
        """A folder that did not exist before. Raises `OSError`."""
        source, files = self.check.folder, self.check.adapter.files
        if not source.name.startswith(temporary.PREFIX):  # as the callback's is, whose process may have ended
            temporary.remove_abandoned(self.place)
        folder = next(each for each in map(self._folder, itertools.count(1)) if not os.path.lexists(each))
        beside = () if self.check.prompt else (name for name in tokenizer_files.FILES if (source / name).is_file())
        with (
            LocalStore(self.place).publish(folder.name, PUBLISHED_LAST) as stage,
            no_more_open_than(guarding_paths(source, files), stage),
        ):
            for name in {*files, *beside}:
                atomic.copy(source / name, stage / name)
            if not self._is_same(stage):
                raise OSError("its files changed after they were checked")
            write_manifest(stage, self._manifest())
        return folder

    def _folder(self, number: int) -> Path:
        return self.place / (plain_name(self.versioned_name) + f".{number}" * (number > 1))

    def _is_same(self, folder: Path) -> bool:
        files = self.check.adapter.files
        return all((folder / name).is_file() and digest(folder / name) == files[name] for name in files)

    def _manifest(self) -> Manifest:
        """With the probe, so that `audit` can compare an adapter that was trained without the callback too."""
        own = None if self.check.manifest_error else read_manifest(self.check.folder)
        if own is None or own.files != self.check.adapter.files:
            return manifest_of(self.check, reports_of(self.check), for_copy=True)
        return msgspec.structs.replace(own, probe=self.check.probe)


def lasting_copy(name: str, check: Check) -> Path:
    """A copy from which to serve the adapter. It goes to the cache if the run's folder is read-only."""
    failure: Exception | None = None
    for place in (usual_place(check.folder.resolve(), inside_run=False), None):
        try:
            versions = Copies(place or make_cache_folder() / COPIES_FOLDER, versioned_name(name, check), check)
            return versions.find() or versions.add()
        except (OSError, ReadError) as error:
            failure = error
    raise UsageError(
        f"Checkpoint rotation could delete {check.folder} while it is served, and it could not be copied ({failure}). "
        "Put the path of a folder with room in SERVABLE_LORA_CACHE."
    )


def remove(copy: Path) -> None:
    shutil.rmtree(copy, ignore_errors=True)
    with atomic.unless_unsupported():
        if copy.parent.name == COPIES_FOLDER:
            copy.parent.rmdir()  # if that was the only one
