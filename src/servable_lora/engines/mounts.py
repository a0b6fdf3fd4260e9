"""The files that a server in a container must see."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path


def with_mounts(argv: Sequence[str], file_flags: Collection[str], paths: Iterable[str]) -> tuple[list[str], list[str]]:
    """`argv` with absolute paths after `file_flags`, and the volumes that hold those and `paths`."""
    argv = list(argv)
    files = [n + 1 for n, word in enumerate(argv[:-1]) if word in file_flags and os.path.exists(argv[n + 1])]  # noqa: PTH110
    for place in files:
        argv[place] = os.path.abspath(argv[place])  # noqa: PTH100
    paths = [path for path in (*paths, *(argv[place] for place in files)) if path.startswith("/")]
    mounts = {each for path in paths for each in _with_link_targets(Path(path))}
    return argv, sorted(str(each) for each in mounts if mounts.isdisjoint(each.parents))


def _with_link_targets(path: Path) -> Iterator[Path]:
    """The files of a snapshot in the Hub cache are links to another folder."""
    yield path
    for link in (each for each in path.glob("*") if each.is_symlink() and each.is_file()):
        target = Path(os.path.normpath(path / link.readlink()))
        yield target.parent if target.parent.name == "blobs" else target
