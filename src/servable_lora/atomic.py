"""Files that appear whole or not at all: write, sync, rename."""

import contextlib
import os
import uuid
from pathlib import Path


def temporary_name() -> str:
    """Hidden from `verify`, and new each time, without drawing on the random state that training has seeded."""
    return f".servable-{uuid.uuid4().hex[:12]}"


def write(path: Path, content: bytes) -> None:
    temporary = path.with_name(temporary_name())
    try:
        temporary.write_bytes(content)
        move(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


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
