"""A place in which finished folders are published."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from servable_lora.storage import atomic, temporary

LATEST = "latest"
"""In a folder of exports, the link to the newest servable one."""


class Store(Protocol):
    """A place for published folders. No folder looks complete before it is, and publishing never replaces one."""

    def exists(self, name: str) -> bool: ...
    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, content: bytes) -> None:
        """Replace a small file, all at once."""

    def link(self, name: str, target: str | None) -> None:
        """Make `name` stand for the folder `target`, or remove the link if `target` is None."""


@dataclass(frozen=True)
class LocalStore:
    root: Path

    def exists(self, name: str) -> bool:
        return os.path.lexists(self.root / name)

    def read(self, name: str) -> bytes | None:
        path = self.root / name
        if not path.is_file():
            return None
        return path.read_bytes()

    def write(self, name: str, content: bytes) -> None:
        atomic.write(self.root / name, content)

    @contextlib.contextmanager
    def publish(self, name: str, last: Sequence[str]) -> Iterator[Path]:
        """Yield an empty folder to fill, and then publish it. One that is left empty is discarded.

        Where the files cannot appear all at once, those named in `last` come last, in that order. An empty folder that
        is already there is kept: it may be a mount point, or have its own owner and mode.
        Raises `FileExistsError` if another writer has published that name first.
        """
        destination = self.root / name
        stage_parent = destination if destination.is_dir() else self.root
        with temporary.hidden_folder(stage_parent) as stage:
            stage.mkdir(parents=True)
            yield stage
            if not any(stage.iterdir()):
                return

            with atomic.unless_unsupported():
                if not destination.exists():
                    stage.rename(destination)  # which fails if another writer has filled it since
                    return
            _move_files(stage, destination, last)

    def link(self, name: str, target: str | None) -> None:
        if target is None:
            (self.root / name).unlink()
        else:
            atomic.link(self.root / name, target)


def is_empty(folder: Path) -> bool:
    """Whether the folder is empty, apart from our unfinished work and the `lost+found` of a new file system."""
    return all(path.name.startswith(temporary.PREFIX) or path.name == "lost+found" for path in folder.iterdir())


def _move_files(stage: Path, destination: Path, last: Sequence[str]) -> None:
    destination.mkdir(exist_ok=True)
    claim = destination / temporary.CLAIM
    try:
        claim.mkdir()  # only one writer can
    except FileExistsError:
        reason = f"it is no longer empty. If no other process is writing to it, remove {temporary.CLAIM} from it"
        raise FileExistsError(errno.EEXIST, reason) from None

    try:
        if not is_empty(destination):
            raise FileExistsError(errno.EEXIST, "it is no longer empty")
        files = [path.relative_to(stage) for path in stage.rglob("*") if path.is_file()]
        files.sort(key=lambda file: last.index(str(file)) if str(file) in last else -1)

        with contextlib.ExitStack() as undo:
            for file in files:
                target = destination / file
                if not target.parent.exists():
                    undo.callback(shutil.rmtree, destination / file.parts[0], ignore_errors=True)
                    target.parent.mkdir(parents=True)
                undo.callback(target.unlink, missing_ok=True)
                atomic.move(stage / file, target)
            undo.pop_all()
    finally:
        claim.rmdir()
