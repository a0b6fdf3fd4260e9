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
    """Download an adapter into the Hub cache, and return the folder of its snapshot."""
    snapshot = hub.fetch(name, None, CONFIG_FILE)
    hub.fetch_present(name, snapshot, [MANIFEST_FILE, *tokenizer_files.SMALL_FILES, "tokenizer.json"])
    hub.fetch_present(name, snapshot, [*pooling.FILES, *VALUE_HEAD_FILES])
    if find_value_head(snapshot):
        hub.fetch_present(name, snapshot, TRAINING_LOGS)
    _fetch_weights(name, snapshot)

    manifest = None
    with contextlib.suppress(ReadError):  # a rule reports it
        manifest = read_manifest(snapshot)
    served = _served_files(manifest, PurePosixPath()) if manifest else ()
    hub.fetch_present(name, snapshot, served)
    return snapshot


def _fetch_weights(name: str, snapshot: Path) -> None:
    """Download the first weights file that the repository has."""
    for file in WEIGHTS_FILES:
        hub.fetch_present(name, snapshot, [file])
        if (snapshot / file).exists():
            return
    if hub.is_offline():
        raise ReadError("its weights are not in the Hub cache, and HF_HUB_OFFLINE is set")


def from_bucket(url: str, *, only_last: bool) -> Path:
    """Download the adapters at `url` into our cache, and return their folder. Each object is fetched only once."""
    bucket = Bucket(url)
    try:
        bucket = _follow_latest(bucket)
        return _download(bucket, only_last=only_last)
    except BucketError as error:
        raise UsageError(str(error)) from None
    except ReadError as error:
        raise UsageError(f"{bucket}/{LATEST} cannot be read: {error}.") from None
    except OSError as error:
        remedy = "If the disk is full, put the path of a folder with room in SERVABLE_LORA_CACHE."
        raise UsageError(f"{bucket} could not be downloaded ({error.strerror or error}). {remedy}") from None


def _follow_latest(bucket: Bucket) -> Bucket:
    """Return the folder of the step that `bucket` points to, if it is a `latest` link. Otherwise return `bucket`."""
    parent, _, name = str(bucket).rpartition("/")
    if name != LATEST or parent.endswith("/"):
        return bucket

    target = _step_named(Bucket(parent).read(LATEST))
    if not target:
        return bucket
    return Bucket(parent) / target


def _download(bucket: Bucket, *, only_last: bool) -> Path:
    objects = _published(bucket.objects())
    latest = None
    if LATEST in objects:
        latest = _step_named(read_small(bucket.download(objects[LATEST])))
    if only_last:
        objects = _of_one_adapter(bucket, objects, latest)

    wanted = _wanted_names(bucket, objects)
    if not wanted:
        raise UsageError(f"{bucket} holds no adapter, or its upload has not finished. Check the folder's name.")

    files = {name: objects[name] for name in wanted & objects.keys()}
    if latest:
        files[f".{LATEST}"] = objects[LATEST]  # so that another target gives another folder
    folder = bucket.snapshot(files)

    if latest and (folder / latest).is_dir():
        with contextlib.suppress(FileExistsError):
            (folder / LATEST).symlink_to(latest)
    return folder


def _wanted_names(bucket: Bucket, objects: Mapping[str, StoredObject]) -> set[str]:
    """Return the names of the adapters' files, and of all files that their manifests list."""
    wanted = {name for name in objects if f"/{name}".endswith(_WANTED)}
    manifest_names = [name for name in wanted if PurePosixPath(name).name == MANIFEST_FILE]
    for name in manifest_names:
        with contextlib.suppress(ReadError):
            manifest = decode_manifest(read_small(bucket.download(objects[name])))
            wanted.update(_served_files(manifest, PurePosixPath(name).parent))
    return wanted


def _served_files(manifest: Manifest, folder: PurePosixPath) -> list[str]:
    return [(folder / manifest.adapter_path / file).as_posix() for file in (MANIFEST_FILE, *manifest.files)]


def _step_named(link: bytes | None) -> str | None:
    target = (link or b"").decode(errors="replace").strip()
    return target if re.fullmatch(r"step-[\d.]{1,30}", target) else None


def _published(objects: Mapping[str, StoredObject]) -> dict[str, StoredObject]:
    """Return the objects without the folders that are still being uploaded, or that `verify` does not search."""
    claimed = (name.removesuffix(temporary.CLAIM) for name in objects if name.endswith(temporary.CLAIM))
    unfinished = tuple(folder for folder in claimed if folder + MANIFEST_FILE not in objects)
    return {name: stored for name, stored in objects.items() if not name.startswith(unfinished) and _is_searched(name)}


def _is_searched(name: str) -> bool:
    for part in name.split("/"):
        if not part or part.startswith((".", "\\")) or part in (COPIES_FOLDER, EXPORTS_FOLDER):
            return False
    return True


def _of_one_adapter(bucket: Bucket, objects: dict[str, StoredObject], latest: str | None) -> dict[str, StoredObject]:
    """Return the objects of the bucket's own adapter, or else of its last step, or else of its only adapter."""
    top_names = {name.partition("/")[0] for name in objects}
    steps = {}
    for name in top_names:
        step = step_of(Path(name))
        if step is not None:
            steps[name] = step

    has_own_adapter = not top_names.isdisjoint(_ADAPTER_FILES)
    if has_own_adapter:
        kept = top_names - steps.keys()
    elif steps:
        last = max(steps, key=lambda name: (name == latest, steps[name], name))
        kept = {last, LATEST, *TRAINING_LOGS}
    else:
        configs = sorted(name for name in objects if name.endswith(f"/{CONFIG_FILE}"))
        if len(configs) > 1:
            example = f"{bucket}/{configs[-1].partition('/')[0]}"
            raise UsageError(f"{bucket} holds {len(configs)} adapters. Name one, such as {example}.")
        kept = top_names
    return {name: stored for name, stored in objects.items() if name.partition("/")[0] in kept}
