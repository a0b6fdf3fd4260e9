"""Finding a base model: a folder, the Hub cache, a manifest, or the Hub's metadata."""

import os
import re
from pathlib import Path

import msgspec

from servable_lora.errors import ReadError
from servable_lora.model import hub, tokenizer
from servable_lora.model.adapter import holds_adapter
from servable_lora.model.base import BaseModel, describe, read_folder

_SNAPSHOT = re.compile(r"models--([^/]+)/snapshots/([0-9a-f]{40})/?$")


class AdapterAsBaseError(ReadError):
    """What was named as the base model is an adapter."""


def local_folder(name: str, revision: str | None) -> Path | None:
    """Where this machine keeps the model: the folder `name`, or its snapshot in the Hub cache."""
    if os.path.isdir(name):  # noqa: PTH112 - unlike `Path.is_dir`, it is False for a path that may not be entered
        return Path(name)
    return hub.cached(name, revision, "config.json")


def read_local(name: str, revision: str | None) -> BaseModel | None:
    folder = local_folder(name, revision)
    if folder is None:
        return None
    if holds_adapter(folder) and not (folder / "config.json").exists():
        raise AdapterAsBaseError("it is an adapter, not a model")
    if folder == Path(name):
        return read_folder(folder, str(folder.absolute()))
    return read_folder(folder, name, revision=folder.name)


def find_base(name: str, revision: str | None, recorded: BaseModel | None) -> BaseModel:
    """The model as this machine has it, else as a manifest recorded it, else as the Hub describes it."""
    if (elsewhere := _SNAPSHOT.search(name.replace("\\", "/"))) and local_folder(name, None) is None:
        name, revision = elsewhere[1].replace("--", "/"), elsewhere[2]  # another machine's cache
        recorded = recorded and msgspec.structs.replace(recorded, id=name, revision=revision)
    if revision == "unsloth":  # Unsloth writes its name there, and there is no such branch
        revision = None
    local = read_local(name, revision)
    if local and local.modules and (recorded is None or local.has_all_shapes):
        return local
    if recorded:
        return recorded
    if local and local.revision is None:
        raise ReadError("its folder does not hold a whole model: a weights file is missing")
    if not hub.is_id(name):
        raise ReadError("there is no such folder on this machine")
    try:
        snapshot = hub.fetch(name, revision, "config.json")
    except ReadError as error:
        raise ReadError(f"there is no such folder, and {error}") from error
    hub.fetch_present(name, snapshot, [*tokenizer.SMALL_FILES, "generation_config.json"])
    return describe(snapshot, name, snapshot.name, hub.fetch_shapes(name, snapshot))
