"""Finding the adapters under a path."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from servable_lora.errors import ReadError, UsageError
from servable_lora.manifest import MANIFEST_FILE, Manifest, read_manifest
from servable_lora.model import hub, tokenizer
from servable_lora.model.adapter import WEIGHTS_FILES, holds_adapter
from servable_lora.model.config import CONFIG_FILE

_DEPTH = 2  # an output folder, its checkpoints, and their named adapters


@dataclass(frozen=True)
class Location:
    """A folder that holds an adapter, or should."""

    folder: Path
    step: int | None = None
    manifest: Manifest | None = None
    manifest_error: str | None = None


def locate(name: str | os.PathLike[str]) -> list[Location]:
    """The adapters under a path. Text like `owner/name` is a Hub id, unless there is a folder `owner`."""
    owner, slash, _ = name.partition("/") if isinstance(name, str) and hub.is_id(name) else ("", "", "")
    if not slash or os.path.lexists(owner):
        return find_adapters(Path(os.path.expanduser(name)))  # noqa: PTH111 - `Path` raises on an unknown user
    try:
        return find_adapters(_download(str(name)))
    except ReadError as error:
        raise UsageError(f"{name} does not exist as a folder, and as a Hub id it cannot be read: {error}.") from error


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
    """Checkpoints in step order, then the rest. A folder with no adapter gives itself, to be judged as such."""
    try:
        if path.is_file() and (path.name == CONFIG_FILE or path.suffix in (".safetensors", ".bin", ".pt")):
            path = path.parent
        if not path.is_dir():
            problem = "is not a folder" if path.exists() else "does not exist"
            raise UsageError(f"{path} {problem}. Give an adapter's folder or a training run's output folder.")
        found = {location.folder.resolve(): location for location in _walk(path, _DEPTH, None)}
    except OSError as error:
        raise UsageError(f"{error.filename} cannot be opened ({error.strerror}).") from error
    return list(found.values()) or [Location(path)]


def _walk(folder: Path, depth: int, step: int | None) -> Iterator[Location]:
    step = _step(folder) if _step(folder) is not None else step
    try:
        manifest, error = read_manifest(folder), None
    except ReadError as caught:
        manifest, error = None, str(caught)

    training = manifest.training if manifest else None
    frozen = training.frozen_adapters if training else ()
    children = [child for child in folder.iterdir() if _may_hold_adapter(child, frozen)] if depth else []
    children.sort(key=lambda child: (child.is_symlink(), _step(child) is None, _step(child), child.name))
    found = [location for child in children for location in _walk(child, depth - 1, step)]
    yield from found

    if manifest:
        yield Location(folder / manifest.adapter_path, training.step if training else step, manifest)
    elif error or holds_adapter(folder) or (_step(folder) is not None and not found):
        yield Location(folder, step, manifest_error=error)


def _may_hold_adapter(path: Path, frozen: tuple[str, ...]) -> bool:
    return not path.name.startswith(".") and path.name not in (*frozen, "lost+found") and path.is_dir()


def _step(folder: Path) -> int | None:
    match = re.fullmatch(r"(?:checkpoint|step)-(\d+)(?:\.\d+)?", folder.name)
    return int(match[1]) if match else None
