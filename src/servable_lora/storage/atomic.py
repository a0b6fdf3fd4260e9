"""Files that appear whole or not at all: write, sync, rename.

Object storage that is mounted as a folder may not sync or rename. There a file is copied into place, and it is the
manifest, written last, that shows a folder to be complete.
"""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from servable_lora.storage.temporary import temporary_name

_LOST_DATA = (errno.ENOSPC, errno.EDQUOT, errno.EIO)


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


def move(source: Path, destination: Path) -> None:
    """Put a finished file in place."""
    with unless_unsupported(), source.open("rb+") as file:
        os.fsync(file.fileno())
    with unless_unsupported():
        source.replace(destination)
        return
    shutil.copyfile(source, destination)


@contextlib.contextmanager
def unless_unsupported() -> Iterator[None]:
    """Go on if the file system lacks an operation. Mounts report that with many different errors."""
    try:
        yield
    except OSError as error:
        if error.errno in _LOST_DATA:
            raise


@contextlib.contextmanager
def keeping_times(folders: Iterable[Path]) -> Iterator[None]:
    """Restore the folders' access and modification times afterwards.

    Rotation deletes the checkpoint whose folder was modified longest ago, so a write must not make an old one look new.
    """
    before = {folder: folder.stat() for folder in folders if folder.is_dir()}
    try:
        yield
    finally:
        for folder, status in before.items():
            with unless_unsupported():
                os.utime(folder, ns=(status.st_atime_ns, status.st_mtime_ns))


@contextlib.contextmanager
def beside(path: Path) -> Iterator[Path]:
    """Yield a temporary path next to `path`, from which a file can be renamed to it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(temporary_name())
    try:
        yield temporary
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
