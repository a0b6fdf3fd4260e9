"""`status`: which adapter each of a server's names means. It makes the server compute nothing."""

import contextlib
import datetime
import functools
import json
from pathlib import Path
from typing import Any

import msgspec

from servable_lora.artifacts.adapter import WEIGHTS_FILES
from servable_lora.artifacts.deployment_history import read_entry
from servable_lora.artifacts.folder_names import COPY_NAME, copy_of, short_hash, step_of
from servable_lora.artifacts.lora_config import CONFIG_FILE
from servable_lora.artifacts.manifest import Manifest, read_manifest
from servable_lora.engines.choice import EngineChoices
from servable_lora.engines.server_client import TEMPORARY_PREFIX
from servable_lora.errors import NotRunError, ReadError
from servable_lora.formats.scanning import digest
from servable_lora.smoke.server_session import Clock, ServerSession
from servable_lora.storage.paths import StrPath
from servable_lora.workflows import copies
from servable_lora.workflows.served_folders import adapters_root, folder_at
from servable_lora.workflows.switching import Spelling

_MOST_HASHED_BYTES = 200_000_000


class ServedName(msgspec.Struct, frozen=True):
    """One of a server's adapters. What its files would say is None if they are not on this machine."""

    name: str
    """The `model` with which a request gets it."""
    path: str
    """Its folder, as the server sees it."""
    hash: str | None = None
    run: str | None = None
    step: int | None = None
    since: datetime.datetime | None = None
    """When `deploy` or `rollback` gave it this name."""
    is_copy: bool = False
    """Whether the folder never changes. Any other may have been saved again since the server read it."""
    previous_hash: str | None = None
    """Of the adapter to which `rollback` would go."""


class Status(msgspec.Struct, frozen=True):
    url: str
    engine: str | None = None
    version: str | None = None
    base_model: str | None = None
    adapters: tuple[ServedName, ...] = ()
    error: str | None = None
    """Why the server could not be asked."""

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {"schema_version": 1, **json.loads(json.dumps(msgspec.to_builtins(self)))}


def status(url: str, *, adapters: StrPath | None = None, timeout: float = 10) -> Status:
    """List the run and the hash behind each name of a running vLLM or SGLang. `audit` checks that it answers so.

    Args:
        url: The server. Its key goes in `VLLM_API_KEY` or `SGLANG_API_KEY`.
        adapters: As for `audit`.
        timeout: The seconds that the server gets.

    Raises:
        UsageError: An argument is wrong. A server that does not answer raises nothing, and sets `error`.
    """
    session = ServerSession(url, EngineChoices(), Clock(timeout))
    root = adapters_root(adapters)
    try:
        with session.step():
            session.connect()
            listed = session.client.adapters()
    except NotRunError as error:
        return Status(url, error=f"{error.detail} {error.remedy}")

    describe = functools.cache(_describe)
    names = []
    for name, path in listed.items():
        if name.startswith(TEMPORARY_PREFIX):
            continue
        served = describe(Spelling.of(path).folder, root, url.rstrip("/").removesuffix("/v1"))
        is_versioned_name = served.hash is not None and name.endswith(f"-{served.hash}")
        if is_versioned_name:
            served = msgspec.structs.replace(served, since=None, previous_hash=None)
        names.append(msgspec.structs.replace(served, name=session.model(name), path=path))

    names.sort(key=lambda served: served.name)
    return Status(url, session.engine.key, session.version, session.base_name, tuple(names))


def _describe(path: str, root: Path | None, url: str) -> ServedName:
    folder = folder_at(path, root)
    if folder is None:
        hash_in_name = _hash_in_name(path)
        return ServedName("", path, hash_in_name, is_copy=hash_in_name is not None)

    manifest = None
    with contextlib.suppress(OSError, ReadError):
        manifest = read_manifest(folder)
    run = copies.origin(folder)
    step = manifest.training.step if manifest and manifest.training else step_of(Path(run))
    if not copy_of(folder):
        return ServedName("", path, _hash_of_files(folder, manifest), run, step)

    entry = read_entry(folder)
    way_back = entry.previous_on(url) if entry else None
    return ServedName(
        name="",
        path=path,
        hash=_hash_in_name(folder.name),
        run=entry.run if entry else None,
        step=step,
        since=entry.since if entry else None,
        is_copy=True,
        previous_hash=_hash_in_name(way_back.there) if way_back else None,
    )


def _hash_in_name(path: str) -> str | None:
    folder_name = path.rpartition("/")[2]
    match = COPY_NAME.fullmatch(folder_name)
    if match is None:
        return None
    return folder_name.removeprefix(f"{match[1]}-")[:12]


def _hash_of_files(folder: Path, manifest: Manifest | None) -> str | None:
    """Hash the files if that is quick, and otherwise go by the manifest."""
    with contextlib.suppress(OSError, ReadError):
        files = [folder / name for name in (CONFIG_FILE, *WEIGHTS_FILES) if (folder / name).is_file()]
        if sum(file.stat().st_size for file in files) <= _MOST_HASHED_BYTES:
            return short_hash({file.name: digest(file) for file in files})
    if manifest and manifest.adapter_path == ".":
        return short_hash(manifest.files)
    return None
