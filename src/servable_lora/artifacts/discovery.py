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
    """Where the adapter was found: `folder` itself, or the folder whose manifest points to it."""
    place: tuple[str, ...] = ()
    """The names of the folders that lead from the given path to `home`."""
    step: int | None = None
    state: State = frozenset()
    """The state of `home` before its manifest was read."""
    manifest: Manifest | None = None
    manifest_error: str | None = None
    error: str | None = None


def locate(name: str | os.PathLike[str], *, only_last: bool = False) -> list[Location]:
    """Return the adapters under a path. Text like `owner/name` is a Hub id, unless there is a folder `owner`.

    With `only_last`, the earlier steps of a run may be left out.
    """
    if object_storage.is_url(name):
        return find_adapters(downloads.from_bucket(str(name), only_last=only_last))
    if not _is_hub_repository(name):
        return find_adapters(expanded(name))
    try:
        return find_adapters(downloads.from_hub(str(name)))
    except ReadError as error:
        raise UsageError(f"{name} does not exist as a folder, and as a Hub id it cannot be read: {error}.") from error


def _is_hub_repository(name: str | os.PathLike[str]) -> bool:
    if not isinstance(name, str) or not hub.is_id(name):
        return False
    owner, slash, _ = name.partition("/")
    return bool(slash) and not os.path.lexists(owner)


def locate_last(name: str | os.PathLike[str], *, or_checkpoint: bool) -> Location:
    """Return the one adapter that a path stands for.

    That is the path's own adapter, or the only one under it, or with `or_checkpoint` that of its last checkpoint.
    """
    *others, last = locate(name, only_last=or_checkpoint)
    if not others or not last.place:
        return last
    if or_checkpoint and _is_alone_in_checkpoint(last, others):
        return last
    raise UsageError(f"{name} holds {len(others) + 1} adapters. Name one, such as {last.home}.")


def _is_alone_in_checkpoint(location: Location, others: list[Location]) -> bool:
    top_folder = location.place[0]
    if step_of(Path(top_folder)) is None:
        return False
    return all(other.place[:1] != (top_folder,) for other in others)


def find_adapters(path: Path) -> list[Location]:
    """Return the adapters under a local path, or the path itself if it has none.

    Folders that are not checkpoints come first, then the checkpoints in step order, then the path's own adapter.
    """
    try:
        if path.is_file() and (path.name == CONFIG_FILE or path.suffix in (".safetensors", ".bin", ".pt")):
            path = path.parent
        if not path.is_dir():
            problem = "is not a folder" if path.exists() else "does not exist"
            raise UsageError(f"{path} {problem}. Pass an adapter's folder or a training run's output folder.")
        os.listdir(path)  # noqa: PTH208
    except OSError as error:
        raise UsageError(f"{path} cannot be opened ({error.strerror}).") from error

    locations: dict[str, Location] = {}
    for location in _walk(path, (), None, set()):
        real_path = os.path.realpath(location.folder)
        locations.pop(real_path, None)  # a manifest above it may point to it again
        locations[real_path] = location
    return list(locations.values()) or [Location(path, path)]


def look(folder: Path, place: tuple[str, ...], step: int | None) -> Location:
    """Return the location that one folder describes, without searching the folders in it."""
    state = state_of(folder)
    try:
        manifest = read_manifest(folder)
        if manifest is None:
            return Location(folder, folder, place, step, state)
        if manifest.adapter_path != "." and not digests_in(folder).items() <= manifest.beside.items():
            raise ReadError(f"{MANIFEST_FILE} is for an earlier save than the adapter beside it")
    except ReadError as error:
        return Location(folder, folder, place, step, state, manifest_error=str(error))
    except OSError as error:
        return Location(folder, folder, place, step, state, error=folder_error(error))

    if manifest.training:
        step = manifest.training.step
    return Location(folder / manifest.adapter_path, folder, place, step, state, manifest)


def state_of(folder: Path) -> State:
    state = set()
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name in _WATCHED:
                    status = entry.stat(follow_symlinks=False)
                    state.add((entry.name, status.st_ino, status.st_size, status.st_mtime_ns))
    except OSError:
        return frozenset()
    return frozenset(state)


def _walk(folder: Path, place: tuple[str, ...], step: int | None, followed: set[str]) -> Iterator[Location]:
    """Yield the locations under `folder`, and then its own.

    `followed` holds the targets of the links that were followed so far, so that none is searched twice.
    """
    if os.path.islink(folder):  # noqa: PTH114
        target = os.path.realpath(folder)
        if target in followed:
            return
        followed.add(target)

    own_step = step_of(folder)
    if own_step is not None:
        step = own_step
    here = look(folder, place, step)

    frozen: tuple[str, ...] = ()
    if here.manifest and here.manifest.training:
        frozen = here.manifest.training.frozen_adapters
    try:
        children = _children(folder, frozen)
        has_adapter = holds_adapter(folder)
    except OSError as error:
        if os.path.lexists(folder):  # otherwise checkpoint rotation has deleted it
            yield dataclasses.replace(here, error=folder_error(error))
        return
    if children and len(place) == _DEPTH:
        yield dataclasses.replace(here, error=f"The folder's own folders are more than {_DEPTH} deep")
        return

    below: list[Location] = []
    for child in children:
        below.extend(_walk(child, (*place, child.name), here.step, followed))
    yield from below

    has_own_files = here.manifest or here.manifest_error or has_adapter
    if has_own_files or (not below and _is_checkpoint(folder, place)):
        yield here


def _is_checkpoint(folder: Path, place: tuple[str, ...]) -> bool:
    """Whether this folder is a trainer's checkpoint.

    Further down, logs and evaluations have folders of such names too. There it must also hold a trainer's files.
    """
    if step_of(folder) is None:
        return False
    if len(place) <= 1:
        return True
    return any(any(folder.glob(pattern)) for pattern in _TRAINER_FILES)


def _children(folder: Path, frozen: tuple[str, ...]) -> list[Path]:
    """Return the folders to search. A link that only leads back up, or to a sibling, as `latest` does, is left out."""
    names = {path.name for path in folder.iterdir() if not path.name.startswith(".")}
    names -= {*frozen, *_NOT_SEARCHED}
    real_folder = Path(os.path.realpath(folder))

    def is_wanted(child: Path) -> bool:
        if is_pissa_helper(child) and holds_adapter(child):
            return False
        if not child.is_symlink():
            return child.is_dir()

        target = Path(os.path.realpath(child))
        if not os.path.isdir(target):  # noqa: PTH112
            return step_of(child) is not None
        leads_up = real_folder.is_relative_to(target)
        leads_to_sibling = target.parent == real_folder and target.name in names
        return not (leads_up or leads_to_sibling)

    children = [folder / name for name in names if is_wanted(folder / name)]
    children.sort(key=lambda child: (step_of(child) is not None, step_of(child), child.name))

    # The target of `latest` comes last, because an export folder may hold later steps of an older run.
    latest = Path(os.path.realpath(folder / LATEST)).name
    if latest.startswith("step-"):
        children.sort(key=lambda child: child.name == latest)
    return children
