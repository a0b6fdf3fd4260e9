"""Files that appear whole or not at all: write, sync, rename."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

TEMPORARY = ".servable-"


def temporary_name() -> str:
    """Hidden from `verify`, and new each time, without drawing on the random state that training has seeded."""
    return f"{TEMPORARY}{uuid.uuid4().hex[:12]}"


def write(path: Path, content: bytes) -> None:
    with beside(path) as temporary:
        temporary.write_bytes(content)
        move(temporary, path)


def copy(source: Path, destination: Path) -> None:
    with beside(destination) as temporary:
        shutil.copyfile(source, temporary)
        move(temporary, destination)


def link(path: Path, target: str) -> None:
    """Make `path` a symbolic link to `target`, with no moment in which it is missing."""
    with beside(path) as temporary:
        temporary.symlink_to(target)
        temporary.replace(path)


def move(source: Path, destination: Path, *, replace: bool = True) -> None:
    """Put a finished file in place. Without `replace`, a file that is already there stays."""
    with source.open("rb+") as file:
        os.fsync(file.fileno())
    if not replace:
        with contextlib.suppress(OSError):  # it exists, or the file system has no hard links
            os.link(source, destination)
        if destination.exists():
            return
    source.replace(destination)


@contextlib.contextmanager
def keeping_times(folders: Iterable[Path]) -> Iterator[None]:
    """Rotation deletes the checkpoint whose folder was modified longest ago, so writing in an old one must not show."""
    before = {folder: folder.stat() for folder in folders if folder.is_dir()}
    try:
        yield
    finally:
        for folder, status in before.items():
            os.utime(folder, ns=(status.st_atime_ns, status.st_mtime_ns))


@contextlib.contextmanager
def beside(path: Path) -> Iterator[Path]:
    """A temporary name from which to rename a file to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(temporary_name())
    try:
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)
