"""Fetching what an engine would read of an adapter, and the files that describe it, from the Hub or a bucket."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from servable_lora.artifacts import pooling
from servable_lora.artifacts.adapter import WEIGHTS_FILES
from servable_lora.artifacts.folder_names import COPIES_FOLDER, EXPORTS_FOLDER, step_of
from servable_lora.artifacts.lora_config import CONFIG_FILE
from servable_lora.artifacts.manifest import MANIFEST_FILE, Manifest, decode_manifest, read_manifest
from servable_lora.artifacts.task import TRAINING_LOGS, VALUE_HEAD_FILES, find_value_head
from servable_lora.errors import ReadError, UsageError
from servable_lora.formats import tokenizer_files
from servable_lora.formats.small_files import read_small
from servable_lora.storage import hub, temporary
from servable_lora.storage.object_storage import Bucket, BucketError, StoredObject
from servable_lora.storage.store import LATEST

_ADAPTER_FILES = (MANIFEST_FILE, CONFIG_FILE, *WEIGHTS_FILES)
_BESIDE = (*tokenizer_files.FILES, *pooling.FILES, *VALUE_HEAD_FILES, *TRAINING_LOGS)
_WANTED = tuple(f"/{name}" for name in (*_ADAPTER_FILES, *_BESIDE))


def from_hub(name: str) -> Path:
    """Into the Hub cache."""
    snapshot = hub.fetch(name, None, CONFIG_FILE)
    hub.fetch_present(name, snapshot, [MANIFEST_FILE, *tokenizer_files.SMALL_FILES, "tokenizer.json"])
    hub.fetch_present(name, snapshot, [*pooling.FILES, *VALUE_HEAD_FILES])
    if find_value_head(snapshot):
        hub.fetch_present(name, snapshot, TRAINING_LOGS)
    for file in WEIGHTS_FILES:
        hub.fetch_present(name, snapshot, [file])
        if (snapshot / file).exists():
            break
    else:
        if hub.is_offline():
            raise ReadError("its weights are not in the Hub cache, and HF_HUB_OFFLINE is set")
    manifest = None
    with contextlib.suppress(ReadError):  # a rule reports it
        manifest = read_manifest(snapshot)
    hub.fetch_present(name, snapshot, _served_files(manifest, PurePosixPath()) if manifest else ())
    return snapshot


def from_bucket(url: str, *, only_last: bool) -> Path:
    """Into our cache. Each object is fetched once."""
    bucket = Bucket(url)
    try:
        parent, _, name = str(bucket).rpartition("/")
        if name == LATEST and not parent.endswith("/") and (target := _step_named(Bucket(parent).read(LATEST))):
            bucket = Bucket(parent) / target
        objects = _published(bucket.objects())
        latest = _step_named(read_small(bucket.download(objects[LATEST]))) if LATEST in objects else None
        objects = _of_one_adapter(bucket, objects, latest) if only_last else objects
        wanted = {name for name in objects if f"/{name}".endswith(_WANTED)}
        for manifest in [name for name in wanted if PurePosixPath(name).name == MANIFEST_FILE]:
            with contextlib.suppress(ReadError):
                found = decode_manifest(read_small(bucket.download(objects[manifest])))
                wanted.update(_served_files(found, PurePosixPath(manifest).parent))
        if not wanted:
            raise UsageError(f"{bucket} holds no adapter, or its upload has not finished. Check the folder's name.")
        link = {f".{LATEST}": objects[LATEST]} if latest else {}  # so that another target gives another folder
        folder = bucket.snapshot({name: objects[name] for name in wanted & objects.keys()} | link)
        if latest and (folder / latest).is_dir():
            with contextlib.suppress(FileExistsError):
                (folder / LATEST).symlink_to(latest)
    except BucketError as error:
        raise UsageError(str(error)) from None
    except ReadError as error:
        raise UsageError(f"{bucket}/{LATEST} cannot be read: {error}.") from None
    except OSError as error:
        remedy = "If the disk is full, put the path of a folder with room in SERVABLE_LORA_CACHE."
        raise UsageError(f"{bucket} could not be downloaded ({error.strerror or error}). {remedy}") from None
    return folder


def _served_files(manifest: Manifest, folder: PurePosixPath) -> list[str]:
    return [(folder / manifest.adapter_path / file).as_posix() for file in (MANIFEST_FILE, *manifest.files)]


def _step_named(link: bytes | None) -> str | None:
    target = (link or b"").decode(errors="replace").strip()
    return target if re.fullmatch(r"step-[\d.]{1,30}", target) else None


def _published(objects: Mapping[str, StoredObject]) -> dict[str, StoredObject]:
    """Without the folders that are still being uploaded, and without those that `verify` does not search."""
    claimed = (name.removesuffix(temporary.CLAIM) for name in objects if name.endswith(temporary.CLAIM))
    unfinished = tuple(folder for folder in claimed if folder + MANIFEST_FILE not in objects)
    return {
        name: stored
        for name, stored in objects.items()
        if not name.startswith(unfinished)
        and not any(part[:1] in ".\\" or part in (COPIES_FOLDER, EXPORTS_FOLDER) for part in name.split("/"))
    }


def _of_one_adapter(bucket: Bucket, objects: dict[str, StoredObject], latest: str | None) -> dict[str, StoredObject]:
    folders = {name.partition("/")[0] for name in objects}
    steps = sorted((name == latest, step, name) for name in folders if (step := step_of(Path(name))) is not None)
    if folders & set(_ADAPTER_FILES):
        folders -= {name for *_, name in steps}
    elif steps:
        folders = {steps[-1][-1], LATEST, *TRAINING_LOGS}
    elif (configs := sorted(name for name in objects if name.endswith(f"/{CONFIG_FILE}")))[1:]:
        example = f"{bucket}/{configs[-1].partition('/')[0]}"
        raise UsageError(f"{bucket} holds {len(configs)} adapters. Name one, such as {example}.")
    return {name: stored for name, stored in objects.items() if name.partition("/")[0] in folders}
