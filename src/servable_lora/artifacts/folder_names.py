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
"""Where `deploy` keeps its copies. Trainer uploads no folder whose name starts with `_`."""
EXPORTS_FOLDER = "_exports"
"""In a run's output folder, the local copies of what is exported to a bucket."""
MERGED_FOLDER = re.compile(r"merged(-\d+)?")
"""In a run's output folder, a model that the callback has merged."""
COPY_NAME = re.compile(r"(.+)-[0-9a-f]{12}(?:\.(\d{1,6}))?")
"""The adapter's name, its hash, and from its second deployment on a number."""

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
    return bool(url_of(folder)) or any(map(is_in_hub_cache, (folder, *folder.parents)))


def enclosing_checkpoint(folder: Path) -> Path | None:
    """The outermost checkpoint that this folder is, or is in. Trainers find those to delete by their names."""
    return next((each for each in reversed((folder, *folder.parents)) if _ROTATED.fullmatch(each.name)), None)


def may_be_rotated(folder: Path, training: Training | None) -> bool:
    """Whether checkpoint rotation can delete it. That holds after the run too, if it is resumed with the same limit."""
    if training and training.keeps_all_checkpoints:
        return False
    folder = folder.resolve()
    return enclosing_checkpoint(folder) is not None and not is_download(folder)


def run_folder(folder: Path) -> Path:
    """The first folder, from this one upwards, whose name was not chosen by a trainer."""
    return next(each for each in (folder, *folder.parents) if not _PART_OF_A_RUN.fullmatch(each.name))


def guarding_paths(folder: Path, files: Iterable[str]) -> list[Path]:
    """Those whose permissions say who may read these files: the files, and the folders around them up to the run's."""
    folder = folder.resolve()
    run = run_folder(enclosing_checkpoint(folder) or folder)
    around = [each for each in (folder, *folder.parents) if each.is_relative_to(run)]
    return [*around, *(folder / name for name in files)]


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
