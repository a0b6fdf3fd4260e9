"""The files that a server in a container must see."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path


def with_mounts(argv: Sequence[str], file_flags: Collection[str], paths: Iterable[str]) -> tuple[list[str], list[str]]:
    """Return `argv` with absolute paths after `file_flags`, and the volumes that hold those files and `paths`."""
    absolute_argv = list(argv)
    files = []
    for index, (flag, value) in enumerate(pairwise(argv)):
        if flag in file_flags and os.path.exists(value):  # noqa: PTH110
            file = os.path.abspath(value)  # noqa: PTH100
            absolute_argv[index + 1] = file
            files.append(file)

    mounts: set[Path] = set()
    for path in (*paths, *files):
        if path.startswith("/"):
            mounts.update(_with_link_targets(Path(path)))

    outermost = [mount for mount in mounts if mounts.isdisjoint(mount.parents)]
    return absolute_argv, sorted(str(mount) for mount in outermost)


def _with_link_targets(path: Path) -> Iterator[Path]:
    """Yield `path`, and the places that its linked files point to.

    The files of a snapshot in the Hub cache are links into a folder `blobs`, which is yielded as a whole.
    """
    yield path
    for child in path.glob("*"):
        if not (child.is_symlink() and child.is_file()):
            continue
        target = Path(os.path.normpath(path / child.readlink()))
        if target.parent.name == "blobs":
            yield target.parent
        else:
            yield target
