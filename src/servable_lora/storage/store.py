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
    """A reader never takes a folder for complete before it is, and publishing never replaces one."""

    def exists(self, name: str) -> bool: ...
    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, content: bytes) -> None:
        """Replace a small file, all at once."""

    def link(self, name: str, target: str | None) -> None:
        """Make `name` stand for the folder `target`, or with None remove it."""


@dataclass(frozen=True)
class LocalStore:
    root: Path

    def exists(self, name: str) -> bool:
        return os.path.lexists(self.root / name)

    def read(self, name: str) -> bytes | None:
        return (self.root / name).read_bytes() if (self.root / name).is_file() else None

    def write(self, name: str, content: bytes) -> None:
        atomic.write(self.root / name, content)

    @contextlib.contextmanager
    def publish(self, name: str, last: Sequence[str]) -> Iterator[Path]:
        """Give an empty folder to fill, and then publish it. One that is left empty is discarded.

        Where the files cannot appear all at once, those named in `last` come last, in that order. An empty folder that
        is already there is kept: it may be a mount point, or have its own owner and mode.
        Raises `FileExistsError` if another writer has published that name first.
        """
        destination = self.root / name
        exists = destination.is_dir()
        with temporary.hidden_folder(destination if exists else self.root) as stage:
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
    """Apart from unfinished work of ours, and from what a new file system comes with."""
    return all(path.name.startswith(temporary.PREFIX) or path.name == "lost+found" for path in folder.iterdir())


def _move_files(stage: Path, destination: Path, last: Sequence[str]) -> None:
    destination.mkdir(exist_ok=True)
    try:
        (claim := destination / temporary.CLAIM).mkdir()  # only one writer can
    except FileExistsError:
        reason = f"it is no longer empty. If no other process is writing to it, remove {temporary.CLAIM} from it"
        raise FileExistsError(errno.EEXIST, reason) from None
    try:
        if not is_empty(destination):
            raise FileExistsError(errno.EEXIST, "it is no longer empty")
        files = [path.relative_to(stage) for path in stage.rglob("*") if path.is_file()]
        with contextlib.ExitStack() as undo:
            for file in sorted(files, key=lambda file: last.index(str(file)) if str(file) in last else -1):
                if not (destination / file).parent.exists():
                    undo.callback(shutil.rmtree, destination / file.parts[0], ignore_errors=True)
                    (destination / file).parent.mkdir(parents=True)
                undo.callback((destination / file).unlink, missing_ok=True)
                atomic.move(stage / file, destination / file)
            undo.pop_all()
    finally:
        claim.rmdir()
