"""What a container needs from this machine: the files that its command names, and the way to the Hub."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path
from urllib.parse import urlsplit

_MOST_LINKS = 40  # in a row, as in Linux


def mounted(argv: Sequence[str], file_flags: Collection[str], paths: Iterable[str]) -> tuple[list[str], list[str]]:
    """Return `argv` with absolute paths after `file_flags`, and the volumes that hold those files and `paths`."""
    absolute_argv = list(argv)
    files = []
    for index, (flag, value) in enumerate(pairwise(argv)):
        if flag in file_flags and os.path.exists(value):  # noqa: PTH110
            file = reachable(os.path.abspath(value))  # noqa: PTH100
            absolute_argv[index + 1] = file
            files.append(file)

    mounts: set[Path] = set()
    for path in (*paths, *files):
        if path.startswith("/"):
            mounts.add(Path(path))
            mounts.update(map(_mount_for, _link_targets(Path(path))))
    return absolute_argv, outermost(map(str, mounts))


def outermost(volumes: Iterable[str]) -> list[str]:
    mounts = set(map(Path, volumes))
    return sorted(str(mount) for mount in mounts if mounts.isdisjoint(mount.parents))


def reachable(path: str) -> str:
    """Return the path under which to mount a folder, so that the links in it work.

    If the path itself goes through a link, a mount puts the folder in another place, from which `..` leads elsewhere.
    """
    if path.startswith("/") and any(_linked_files(Path(path))):
        return os.path.realpath(path)
    return path


def _linked_files(folder: Path) -> Iterator[Path]:
    for child in chain(folder.glob("*"), folder.glob("*/*")):
        if child.is_symlink() and child.is_file():
            yield child


def _link_targets(folder: Path) -> Iterator[Path]:
    """Yield each place on the way from the folder's linked files to their content."""
    for link in _linked_files(folder):
        for _ in range(_MOST_LINKS):
            link = Path(os.path.normpath(link.parent / link.readlink()))
            yield link
            if not link.is_symlink():
                break


def _mount_for(target: Path) -> Path:
    """A snapshot in the Hub cache links to its repository's `blobs`, which may link on to a store for all of them."""
    if target.parent.name == "blobs":
        return target.parent
    return target


def hub_variables(model: str) -> tuple[dict[str, str], list[str]]:
    """Return the variables and the secrets with which a container downloads the model as this machine would."""
    if model.startswith("/"):
        return {}, []

    endpoint = os.environ.get("HF_ENDPOINT")
    if not endpoint:
        return {}, ["HF_TOKEN"]
    has_password = "@" in endpoint or urlsplit(endpoint).query
    if has_password:
        return {}, ["HF_TOKEN", "HF_ENDPOINT"]
    return {"HF_ENDPOINT": endpoint}, ["HF_TOKEN"]
