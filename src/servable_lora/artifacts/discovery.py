"""Finding the adapters under a path."""

import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from servable_lora.artifacts import downloads
from servable_lora.artifacts.adapter import WEIGHTS_FILES, digests_in, holds_adapter, is_pissa_helper
from servable_lora.artifacts.folder_names import COPIES_FOLDER, EXPORTS_FOLDER, step_of
from servable_lora.artifacts.lora_config import CONFIG_FILE
from servable_lora.artifacts.manifest import MANIFEST_FILE, Manifest, read_manifest
from servable_lora.errors import ReadError, UsageError
from servable_lora.formats.small_files import folder_error
from servable_lora.storage import hub, object_storage
from servable_lora.storage.paths import expanded
from servable_lora.storage.store import LATEST

_DEPTH = 16
_WATCHED = (CONFIG_FILE, MANIFEST_FILE, *WEIGHTS_FILES)  # logs go on changing beside a finished adapter
_NOT_SEARCHED = ("lost+found", COPIES_FOLDER, EXPORTS_FOLDER)
_TRAINER_FILES = ("trainer_state.json", "global_step*", "pytorch_model_fsdp*")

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


def locate(name: str | os.PathLike[str], *, only_last: bool = False) -> list[Location]:
    """The adapters under a path. Text like `owner/name` is a Hub id, unless there is a folder `owner`.

    With `only_last`, the earlier steps of a run may be left out.
    """
    if object_storage.is_url(name):
        return find_adapters(downloads.from_bucket(str(name), only_last=only_last))
    owner, slash, _ = name.partition("/") if isinstance(name, str) and hub.is_id(name) else ("", "", "")
    if not slash or os.path.lexists(owner):
        return find_adapters(expanded(name))
    try:
        return find_adapters(downloads.from_hub(str(name)))
    except ReadError as error:
        raise UsageError(f"{name} does not exist as a folder, and as a Hub id it cannot be read: {error}.") from error


def locate_last(name: str | os.PathLike[str], *, or_checkpoint: bool) -> Location:
    """The one adapter that a path stands for: its own, its only one, or if allowed its last checkpoint's."""
    *others, last = locate(name, only_last=or_checkpoint)
    first = last.place[:1]
    alone_in_checkpoint = (
        first and step_of(Path(*first)) is not None and all(each.place[:1] != first for each in others)
    )
    if others and last.place and not (or_checkpoint and alone_in_checkpoint):
        raise UsageError(f"{name} holds {len(others) + 1} adapters. Name one, such as {last.home}.")
    return last


def find_adapters(path: Path) -> list[Location]:
    """Other folders, then checkpoints in step order, then the path's own adapter. With none, the path itself."""
    try:
        if path.is_file() and (path.name == CONFIG_FILE or path.suffix in (".safetensors", ".bin", ".pt")):
            path = path.parent
        if not path.is_dir():
            problem = "is not a folder" if path.exists() else "does not exist"
            raise UsageError(f"{path} {problem}. Pass an adapter's folder or a training run's output folder.")
        os.listdir(path)  # noqa: PTH208
    except OSError as error:
        raise UsageError(f"{path} cannot be opened ({error.strerror}).") from error
    found: dict[str, Location] = {}
    for location in _walk(path, (), None, set()):
        found.pop(real := os.path.realpath(location.folder), None)  # a manifest above it may point to it again
        found[real] = location
    return list(found.values()) or [Location(path, path)]


def look(folder: Path, place: tuple[str, ...], step: int | None) -> Location:
    """What one folder says of itself."""
    state = state_of(folder)
    try:
        if (manifest := read_manifest(folder)) is None:
            return Location(folder, folder, place, step, state)
        if manifest.adapter_path != "." and not digests_in(folder).items() <= manifest.beside.items():
            raise ReadError(f"{MANIFEST_FILE} is for an earlier save than the adapter beside it")
    except ReadError as error:
        return Location(folder, folder, place, step, state, manifest_error=str(error))
    except OSError as error:
        return Location(folder, folder, place, step, state, error=folder_error(error))
    step = manifest.training.step if manifest.training else step
    return Location(folder / manifest.adapter_path, folder, place, step, state, manifest)


def state_of(folder: Path) -> State:
    try:
        with os.scandir(folder) as entries:
            listed = ((entry, entry.stat(follow_symlinks=False)) for entry in entries if entry.name in _WATCHED)
            return frozenset((e.name, s.st_ino, s.st_size, s.st_mtime_ns) for e, s in listed)
    except OSError:
        return frozenset()


def _walk(folder: Path, place: tuple[str, ...], step: int | None, followed: set[str]) -> Iterator[Location]:
    """`followed` has the targets of the links so far, so that none is searched twice."""
    if os.path.islink(folder):  # noqa: PTH114
        if (target := os.path.realpath(folder)) in followed:
            return
        followed.add(target)
    here = look(folder, place, step if step_of(folder) is None else step_of(folder))
    training = here.manifest.training if here.manifest else None
    try:
        children = _children(folder, training.frozen_adapters if training else ())
        holds = holds_adapter(folder)
    except OSError as error:
        if os.path.lexists(folder):  # or rotation has taken it
            yield dataclasses.replace(here, error=folder_error(error))
        return
    if children and len(place) == _DEPTH:
        yield dataclasses.replace(here, error=f"The folder's own folders are more than {_DEPTH} deep")
        return
    found = [each for child in children for each in _walk(child, (*place, child.name), here.step, followed)]
    yield from found
    if here.manifest or here.manifest_error or holds or (not found and _is_checkpoint(folder, place)):
        yield here


def _is_checkpoint(folder: Path, place: tuple[str, ...]) -> bool:
    """Further down, logs and evaluations have folders of such names too."""
    return step_of(folder) is not None and (len(place) <= 1 or any(any(folder.glob(name)) for name in _TRAINER_FILES))


def _children(folder: Path, frozen: tuple[str, ...]) -> list[Path]:
    """The folders to search. A link that only leads back up, or to a sibling, as `latest` does, is left out."""
    names = {path.name for path in folder.iterdir() if not path.name.startswith(".")} - {*frozen, *_NOT_SEARCHED}
    real = Path(os.path.realpath(folder))

    def is_wanted(child: Path) -> bool:
        if is_pissa_helper(child) and holds_adapter(child):
            return False
        if not child.is_symlink():
            return child.is_dir()
        if not os.path.isdir(target := Path(os.path.realpath(child))):  # noqa: PTH112
            return step_of(child) is not None
        return not (real.is_relative_to(target) or (target.parent == real and target.name in names))

    children = [folder / name for name in names if is_wanted(folder / name)]
    children.sort(key=lambda child: (step_of(child) is not None, step_of(child), child.name))
    latest = Path(os.path.realpath(folder / LATEST)).name  # an export folder may hold later steps of an older run
    return sorted(children, key=lambda child: child.name == latest and latest.startswith("step-"))
