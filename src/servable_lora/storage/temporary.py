"""Hidden names for unfinished work, and removing those that a killed process has left."""

import contextlib
import functools
import hashlib
import os
import platform
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

PREFIX = ".servable-"
CLAIM = f"{PREFIX}publishing"
"""The folder that marks a destination as being filled."""
ABANDONED_AFTER_SECONDS = 6 * 3600
"""Without a change, for work whose process cannot be seen from here."""

_NAME = re.compile(rf"{re.escape(PREFIX)}(?:(?P<host>[0-9a-f]{{8}})-(?P<pid>\d{{1,9}})-)?[0-9a-f]{{12}}")


@functools.cache
def _host() -> str:
    """Containers can share a host name, and still number their processes separately."""
    return hashlib.sha256(
        f"{platform.node()} {os.path.realpath('/proc/self/ns/pid').rpartition('/')[2]}".encode()
    ).hexdigest()[:8]


def temporary_name() -> str:
    """Hidden from `verify`, and new each time, without drawing on the random state that training has seeded."""
    return f"{PREFIX}{_host()}-{os.getpid()}-{os.urandom(6).hex()}"


@contextlib.contextmanager
def hidden_folder(parent: Path) -> Iterator[Path]:
    """A new name in `parent`. Whatever is made under it is removed afterwards."""
    folder = parent / temporary_name()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned(folder: Path) -> None:
    for path in folder.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError):
            if is_abandoned(path):
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def is_abandoned(path: Path) -> bool:
    if (name := _NAME.fullmatch(path.name)) is None and path.name != CLAIM:
        return False
    if name and name["host"] == _host() and os.name == "posix":
        try:
            os.kill(int(name["pid"]), 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return time.time() - max(each.lstat().st_mtime for each in [path, *path.rglob("*")]) > ABANDONED_AFTER_SECONDS
