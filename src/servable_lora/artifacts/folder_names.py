"""What a folder's name says, and the name under which its adapter is served."""

import contextlib
import hashlib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from servable_lora.artifacts.adapter import WEIGHTS_FILES
from servable_lora.artifacts.evidence import Training
from servable_lora.artifacts.lora_config import CONFIG_FILE
from servable_lora.artifacts.manifest import read_manifest
from servable_lora.artifacts.prompt_record import SERVING_FOLDER
from servable_lora.errors import ReadError
from servable_lora.formats.scanning import Digest
from servable_lora.storage.object_storage import url_of

COPIES_FOLDER = "_deployed"
"""The folder where `deploy` keeps its copies. Trainer uploads no folder whose name starts with `_`."""
EXPORTS_FOLDER = "_exports"
"""The folder, in a run's output folder, that holds the local copies of what is exported to a bucket."""
MERGED_FOLDER = re.compile(r"merged(-\d+)?")
"""The name of a folder, in a run's output folder, that holds a model that the callback has merged."""
COPY_NAME = re.compile(r"(.+)-[0-9a-f]{12}(?:\.(\d{1,6}))?")
"""The name of a deployed copy: the adapter's name, its hash, and a number if it is not the first deployment."""

_PART_OF_A_RUN = re.compile(
    r"(checkpoint-|step-|global_step_?)[\d.]+|(final|best)([-_](checkpoint|adapter|model))?|latest|default|actor"
    rf"|lora_adapter|pissa_converted|{SERVING_FOLDER}|{EXPORTS_FOLDER}"
)
_ROTATED = re.compile(r"(checkpoint-|global_step_?)\d+")


def step_of(folder: Path) -> int | None:
    match = re.fullmatch(r"(?:checkpoint|step)-(\d+)(?:\.\d+)?", folder.name)
    return int(match[1]) if match else None


def is_in_hub_cache(folder: Path) -> bool:
    return folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")


def is_download(folder: Path) -> bool:
    if url_of(folder):
        return True
    return any(is_in_hub_cache(path) for path in (folder, *folder.parents))


def enclosing_checkpoint(folder: Path) -> Path | None:
    """Return the outermost checkpoint that is this folder or contains it.

    Only the names count, because trainers find the checkpoints to delete by their names.
    """
    for path in reversed((folder, *folder.parents)):
        if _ROTATED.fullmatch(path.name):
            return path
    return None


def may_be_rotated(folder: Path, training: Training | None) -> bool:
    """Whether checkpoint rotation can delete this folder.

    That can happen after the run too, if it is resumed with the same limit.
    """
    if training and training.keeps_all_checkpoints:
        return False
    folder = folder.resolve()
    return enclosing_checkpoint(folder) is not None and not is_download(folder)


def run_folder(folder: Path) -> Path:
    """Return the first folder, from this one upwards, whose name was not chosen by a trainer."""
    return next(path for path in (folder, *folder.parents) if not _PART_OF_A_RUN.fullmatch(path.name))


def guarding_paths(folder: Path, files: Iterable[str]) -> list[Path]:
    """Return the paths whose permissions decide who may read these files.

    They are the folders around the files, up to the run's folder, and the files themselves.
    """
    folder = folder.resolve()
    run = run_folder(enclosing_checkpoint(folder) or folder)
    around = [path for path in (folder, *folder.parents) if path.is_relative_to(run)]
    return [*around, *(folder / name for name in files)]


def name_by_folder(folder: Path) -> str:
    if is_in_hub_cache(folder):
        return plain_name(folder.parent.parent.name.rpartition("--")[2])
    if folder.parts[-2:] == (SERVING_FOLDER, "default"):
        return plain_name(folder.parent.parent.name)
    return plain_name(folder.name)


def name_by_run(folder: Path) -> str:
    return copy_of(folder) or name_by_folder(run_folder(folder))


def short_hash(files: Mapping[str, Digest]) -> str:
    hashes = (files[name].sha256 for name in (CONFIG_FILE, *WEIGHTS_FILES) if name in files)
    return hashlib.sha256("".join(hashes).encode()).hexdigest()[:12]


def without_number(copy: Path) -> Path:
    """Return the path of the first copy of the same adapter: `NAME-HASH` for `NAME-HASH.2`."""
    match = COPY_NAME.fullmatch(copy.name)
    if match and match[2]:
        return copy.with_suffix("")
    return copy


def copy_of(folder: Path) -> str | None:
    """Return the adapter's name, if this folder is a copy that `deploy` has made.

    The hash in the folder's name must match the manifest, because a run's name may end in twelve digits too.
    """
    match = COPY_NAME.fullmatch(folder.name)
    if match is None:
        return None

    name = match[1]
    with contextlib.suppress(OSError, ReadError, ValueError):
        manifest = read_manifest(folder)
        if manifest and folder.name.startswith(f"{name}-{short_hash(manifest.files)}"):
            return name
    return None


def plain_name(text: str) -> str:
    """Turn `text` into a name that needs no quotes."""
    return re.sub(r"[^\w.-]+", "-", text).strip("-.") or "adapter"
