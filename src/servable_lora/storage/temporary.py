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
"""Work whose process cannot be seen from here counts as abandoned after this long without a change."""

_NAME = re.compile(rf"{re.escape(PREFIX)}(?:(?P<host>[0-9a-f]{{8}})-(?P<pid>\d{{1,9}})-)?[0-9a-f]{{12}}")


@functools.cache
def _host() -> str:
    """Return an id for this host and its PID namespace.

    Containers can share a host name, and still number their processes separately.
    """
    namespace = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    return hashlib.sha256(f"{platform.node()} {namespace}".encode()).hexdigest()[:8]


def temporary_name() -> str:
    """Return a new name that `verify` ignores. It does not use the random state that training has seeded."""
    return f"{PREFIX}{_host()}-{os.getpid()}-{os.urandom(6).hex()}"


@contextlib.contextmanager
def hidden_folder(parent: Path) -> Iterator[Path]:
    """Yield an unused path in `parent`. Whatever is made under it is removed afterwards."""
    folder = parent / temporary_name()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove(path: Path) -> None:
    """Remove a file, a link or a whole folder."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def remove_abandoned(folder: Path) -> None:
    for path in folder.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError):
            if is_abandoned(path):
                remove(path)


def is_abandoned(path: Path) -> bool:
    """Whether `path` is unfinished work of ours whose process has ended, or that has not changed for a long time."""
    match = _NAME.fullmatch(path.name)
    if match is None and path.name != CLAIM:
        return False

    if match and match["host"] == _host() and os.name == "posix":
        try:
            os.kill(int(match["pid"]), 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)

    now = time.time()
    last_change = max(entry.lstat().st_mtime for entry in [path, *path.rglob("*")])
    return now - last_change > ABANDONED_AFTER_SECONDS
