"""What the serve commands of all engines are built from."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from servable_lora.artifacts.base_lookup import whole_snapshot
from servable_lora.artifacts.base_model import BaseModel
from servable_lora.formats.command_line import without
from servable_lora.rules import Check


def base_and_flags(base: BaseModel, flags: Sequence[str], *, portable: bool) -> tuple[str, list[str]]:
    """Return the model to start the server on, and `flags` together with the flags that select its commit.

    A server that is given a Hub id asks the Hub for it. That fails behind a mirror that is down or knows only branch
    names, even if the cache has the model. So on this machine it is given the snapshot's folder, and is told to answer
    to the id. A `portable` command is for another machine, and pins the commit instead.
    """
    if base.revision is None or _has_other_revision(flags, base.revision):
        return base.id, list(flags)

    others = list(flags)
    if "--revision" in flags:
        others = without(flags, ("--revision",))

    snapshot = None if portable else whole_snapshot(base)
    if snapshot is None:
        return base.id, ["--revision", base.revision, *others]
    if "--served-model-name" in others:
        return str(snapshot), others
    return str(snapshot), ["--served-model-name", base.id, *others]


def _has_other_revision(flags: Sequence[str], commit: str) -> bool:
    return any(flag == "--revision" and value != commit for flag, value in pairwise(flags))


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


def prompt_flags(check: Check, adapter_path: str) -> list[str]:
    """Return the flags that point the server to files in the adapter's folder, such as its chat template."""
    relative_paths = {need.flag: need.path for need in check.prompt_needs if need.path}
    argv = []
    for flag, relative_path in relative_paths.items():
        path = adapter_path if relative_path == "." else f"{adapter_path}/{relative_path}"
        argv += check.engine.command_line.prompt_flag(flag, path)
    return argv


def without_lora_flags(argv: Sequence[str]) -> list[str]:
    """Return a given server's flags for a merged model, which has no adapter and no revision."""
    lora_flags = [word for word in argv if word.startswith("--") and "lora" in word]
    return without(argv, ("--revision", *lora_flags))
