"""What a folder's name says, and the name under which its adapter is served."""

import contextlib
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from servable_lora.artifacts.adapter import WEIGHTS_FILES
from servable_lora.artifacts.lora_config import CONFIG_FILE
from servable_lora.artifacts.manifest import read_manifest
from servable_lora.artifacts.prompt_record import SERVING_FOLDER
from servable_lora.errors import ReadError
from servable_lora.formats.scanning import Digest

COPIES_FOLDER = "_deployed"
"""Where `deploy` keeps its copies. Trainer uploads no folder whose name starts with `_`."""
EXPORTS_FOLDER = "_exports"
"""In a run's output folder, the local copies of what is exported to a bucket."""
COPY_NAME = re.compile(r"(.+)-[0-9a-f]{12}(?:\.(\d{1,6}))?")
"""The adapter's name, its hash, and from its second deployment on a number."""

_PART_OF_A_RUN = re.compile(
    r"(checkpoint-|step-|global_step_?)[\d.]+|(final|best)([-_](checkpoint|adapter|model))?|latest|default|actor"
    rf"|lora_adapter|pissa_converted|{SERVING_FOLDER}|{EXPORTS_FOLDER}"
)


def step_of(folder: Path) -> int | None:
    match = re.fullmatch(r"(?:checkpoint|step)-(\d+)(?:\.\d+)?", folder.name)
    return int(match[1]) if match else None


def is_in_hub_cache(folder: Path) -> bool:
    return folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")


def run_folder(folder: Path) -> Path:
    """The first folder, from this one upwards, whose name was not chosen by a trainer."""
    return next(each for each in (folder, *folder.parents) if not _PART_OF_A_RUN.fullmatch(each.name))


def name_by_folder(folder: Path) -> str:
    if is_in_hub_cache(folder):
        return plain_name(folder.parent.parent.name.rpartition("--")[2])
    return plain_name(folder.parent.parent.name if folder.parts[-2:] == (SERVING_FOLDER, "default") else folder.name)


def name_by_run(folder: Path) -> str:
    return copy_of(folder) or name_by_folder(run_folder(folder))


def short_hash(files: Mapping[str, Digest]) -> str:
    hashes = (files[name].sha256 for name in (CONFIG_FILE, *WEIGHTS_FILES) if name in files)
    return hashlib.sha256("".join(hashes).encode()).hexdigest()[:12]


def copy_of(folder: Path) -> str | None:
    """If this is a copy that `deploy` has made, its adapter's name. A run's name may end in twelve digits too."""
    with contextlib.suppress(OSError, ReadError, ValueError):
        if (copy := COPY_NAME.fullmatch(folder.name)) and (manifest := read_manifest(folder)):
            return copy[1] if folder.name.startswith(f"{copy[1]}-{short_hash(manifest.files)}") else None
    return None


def plain_name(text: str) -> str:
    """One that needs no quotes."""
    return re.sub(r"[^\w.-]+", "-", text).strip("-.") or "adapter"
