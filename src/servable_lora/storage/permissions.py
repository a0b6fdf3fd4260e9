"""Keeping a copy as private as its source."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from servable_lora.storage.atomic import unless_unsupported


@contextlib.contextmanager
def no_more_open_than(sources: Iterable[Path], folder: Path) -> Iterator[None]:
    """Close a new folder, and what is written into it, to everyone who may not use each of these files and folders.

    The folder is closed first, so that nobody can open a file while it is being written.
    """
    denied = close_like(sources, folder)
    yield
    for path in folder.rglob("*"):
        _deny(path, denied)


def close_like(sources: Iterable[Path], folder: Path) -> int:
    """Make the folder, and close it to everyone who may not use each source. Return the permission bits it lost."""
    folder.mkdir(parents=True, exist_ok=True)
    group = folder.stat().st_gid
    denied = 0
    for source in sources:
        with contextlib.suppress(FileNotFoundError):
            denied |= _denied(source.stat(), group)
    _deny(folder, denied)
    return denied


def is_as_open_as(file: Path, other: Path) -> bool:
    """Whether the same people may use both files."""
    first = file.lstat()
    second = other.lstat()
    return first.st_mode == second.st_mode and first.st_uid == second.st_uid and first.st_gid == second.st_gid


def _denied(source: os.stat_result, group: int) -> int:
    """Return the permission bits that a copy must not have, if it belongs to `group`."""
    if stat.S_ISDIR(source.st_mode):
        open_to_others = source.st_mode & stat.S_IXOTH
        open_to_group = source.st_mode & stat.S_IXGRP
    else:
        open_to_others = source.st_mode & stat.S_IROTH
        open_to_group = source.st_mode & stat.S_IRGRP

    if open_to_others:
        return 0
    if open_to_group and source.st_gid == group:
        return stat.S_IRWXO
    return stat.S_IRWXG | stat.S_IRWXO


def _deny(path: Path, bits: int) -> None:
    if bits:
        with unless_unsupported():
            path.chmod(stat.S_IMODE(path.stat().st_mode) & ~bits)
