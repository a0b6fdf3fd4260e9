"""Finding the adapters under a path."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from servable_lora.errors import ReadError, UsageError
from servable_lora.manifest import MANIFEST_FILE, Manifest, read_manifest
from servable_lora.model import hub, tokenizer
from servable_lora.model.adapter import PISSA_HELPERS, WEIGHTS_FILES, holds_adapter
from servable_lora.model.config import CONFIG_FILE

_SKIPPED = ("lost+found", *PISSA_HELPERS)
_DEPTH = 16
_DEPTH_PAST_LINK = 2  # an output folder's checkpoints and their named adapters, and not a whole other disk

State = frozenset[tuple[str, int, int, int]]
"""The name, inode, size and time of a folder's manifest, config and weights."""


@dataclass(frozen=True)
class Location:
    """A folder that holds an adapter, or should."""

    folder: Path
    home: Path
    """Where it was found: the same folder, or the one whose manifest points to it."""
    place: tuple[str, ...] = ()
    """The way to `home` from the path that was given."""
    step: int | None = None
    state: State = frozenset()
    """Of `home`, from before its manifest was read."""
    manifest: Manifest | None = None
    manifest_error: str | None = None
    error: str | None = None


def locate(name: str | os.PathLike[str]) -> list[Location]:
    """The adapters under a path. Text like `owner/name` is a Hub id, unless there is a folder `owner`."""
    owner, slash, _ = name.partition("/") if isinstance(name, str) and hub.is_id(name) else ("", "", "")
    if not slash or os.path.lexists(owner):
        return find_adapters(Path(os.path.expanduser(name)))  # noqa: PTH111 - `Path` raises on an unknown user
    try:
        return find_adapters(_download(str(name)))
    except ReadError as error:
        raise UsageError(f"{name} does not exist as a folder, and as a Hub id it cannot be read: {error}.") from error


def locate_last(name: str | os.PathLike[str], *, or_checkpoint: bool) -> Location:
    """The one adapter that a path stands for: its own, its only one, or if allowed its last checkpoint's."""
    *others, last = locate(name)
    if others and last.place and not (or_checkpoint and _step(Path(last.place[0])) is not None):
        raise UsageError(f"{name} holds {len(others) + 1} adapters. Name one, such as {last.home}.")
    return last


def _download(name: str) -> Path:
    """Fetch what vLLM would, and the files that describe it, into the Hub cache."""
    snapshot = hub.fetch(name, None, CONFIG_FILE)
    hub.fetch_present(name, snapshot, [MANIFEST_FILE, *tokenizer.SMALL_FILES, "tokenizer.json"])
    for file in WEIGHTS_FILES:
        hub.fetch_present(name, snapshot, [file])
        if (snapshot / file).exists():
            break
    with contextlib.suppress(ReadError):  # which the rules will report
        manifest = read_manifest(snapshot)
        hub.fetch_present(name, snapshot, manifest.files if manifest else ())
    return snapshot


def find_adapters(path: Path) -> list[Location]:
    """Other folders, then checkpoints in step order, then the path's own adapter. With none, the path itself."""
    try:
        if path.is_file() and (path.name == CONFIG_FILE or path.suffix in (".safetensors", ".bin", ".pt")):
            path = path.parent
        if not path.is_dir():
            problem = "is not a folder" if path.exists() else "does not exist"
            raise UsageError(f"{path} {problem}. Give an adapter's folder or a training run's output folder.")
        os.listdir(path)  # noqa: PTH208
    except OSError as error:
        raise UsageError(f"{path} cannot be opened ({error.strerror}).") from error
    found: dict[str, Location] = {}
    for location in _walk(path, (), _DEPTH, None):
        found.pop(real := os.path.realpath(location.folder), None)  # a manifest above it may point to it again
        found[real] = location
    return list(found.values()) or [Location(path, path)]


def look(folder: Path, place: tuple[str, ...], step: int | None) -> Location:
    """What one folder says of itself."""
    state = state_of(folder)
    try:
        if (manifest := read_manifest(folder)) is None:
            return Location(folder, folder, place, step, state)
    except ReadError as error:
        return Location(folder, folder, place, step, state, manifest_error=str(error))
    except OSError as error:
        return Location(folder, folder, place, step, state, error=f"The folder cannot be opened ({error.strerror})")
    step = manifest.training.step if manifest.training else step
    return Location(folder / manifest.adapter_path, folder, place, step, state, manifest)


def state_of(folder: Path) -> State:
    try:
        with os.scandir(folder) as entries:
            listed = ((entry, entry.stat(follow_symlinks=False)) for entry in entries if _is_ours(entry.name))
            return frozenset((e.name, s.st_ino, s.st_size, s.st_mtime_ns) for e, s in listed)
    except OSError:
        return frozenset()


def _is_ours(name: str) -> bool:
    """Logs go on changing beside a finished adapter."""
    return name in (CONFIG_FILE, MANIFEST_FILE, *WEIGHTS_FILES)


def _walk(folder: Path, place: tuple[str, ...], depth: int, step: int | None) -> Iterator[Location]:
    is_checkpoint = _step(folder) is not None
    here = look(folder, place, _step(folder) if is_checkpoint else step)
    training = here.manifest.training if here.manifest else None
    try:
        children = _children(folder, training.frozen_adapters if training else ()) if depth else []
        holds = holds_adapter(folder)
    except OSError as error:
        if os.path.lexists(folder):  # or rotation has taken it
            yield dataclasses.replace(here, error=f"The folder cannot be opened ({error.strerror})")
        return
    found: list[Location] = []
    for child in children:
        further = min(depth - 1, _DEPTH_PAST_LINK) if os.path.islink(child) else depth - 1  # noqa: PTH114
        found += _walk(child, (*place, child.name), further, here.step)
    yield from found
    if here.manifest or here.manifest_error or holds or (is_checkpoint and not found):
        yield here


def _children(folder: Path, frozen: tuple[str, ...]) -> list[Path]:
    """The folders to search. A link that only leads back up, or to a sibling, as `latest` does, is left out."""
    names = {path.name for path in folder.iterdir() if not path.name.startswith(".")} - {*frozen, *_SKIPPED}
    real = Path(os.path.realpath(folder))

    def is_wanted(child: Path) -> bool:
        if not child.is_symlink():
            return child.is_dir()
        if not os.path.isdir(target := Path(os.path.realpath(child))):  # noqa: PTH112
            return _step(child) is not None
        return not (real.is_relative_to(target) or (target.parent == real and target.name in names))

    children = [folder / name for name in names if is_wanted(folder / name)]
    children.sort(key=lambda child: (_step(child) is not None, _step(child), child.name))
    latest = Path(os.path.realpath(folder / "latest")).name  # an export folder may hold later steps of an older run
    return sorted(children, key=lambda child: child.name == latest and latest.startswith("step-"))


def _step(folder: Path) -> int | None:
    match = re.fullmatch(r"(?:checkpoint|step)-(\d+)(?:\.\d+)?", folder.name)
    return int(match[1]) if match else None
