"""Copies of saved adapters in `export_dir`.

An export's files are never changed or removed, because a server reads an adapter's folder again after evicting it.
For a bucket, each export is made in the output folder first, and uploaded from there in the background.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from servable_lora.artifacts.copying import copy_to_new_folder
from servable_lora.artifacts.folder_names import EXPORTS_FOLDER
from servable_lora.artifacts.manifest import (
    MANIFEST_FILE,
    PUBLISHED_LAST,
    Manifest,
    decode_manifest,
    encode_manifest,
)
from servable_lora.errors import ReadError
from servable_lora.storage import temporary
from servable_lora.storage.free_names import NumberedNames
from servable_lora.storage.object_storage import Bucket
from servable_lora.storage.store import LATEST, LocalStore, Store
from servable_lora.training.background import Background
from servable_lora.training.log import log_failure, logger
from servable_lora.training.saving.manifests import SavedAdapter

UPLOAD_SECONDS = 3600
"""For how long the end of a run waits for the uploads that are left."""
_ATTEMPTS = 100


class Exports:
    def __init__(self, export_dir: Path | Bucket, output: Path) -> None:
        self._destination = export_dir
        if isinstance(export_dir, Path):
            self._folder = export_dir
        else:
            self._folder = output.resolve() / EXPORTS_FOLDER
        self._uploads = Background()
        self._uploaded: dict[Path, str] = {}
        """Each local export's name in the bucket."""
        self._missing: dict[Path, SavedAdapter] = {}
        """The local exports that are not in the bucket yet."""
        self._is_ending = False

    def check_bucket(self) -> str | None:
        """Return the reason why nothing can be uploaded, or None if there is no such problem."""
        try:
            if isinstance(self._destination, Bucket):
                self._destination.check_writable()
        except OSError as error:
            return f"export_dir: {error}"
        return None

    def prepare(self, *, is_resumed: bool) -> None:
        temporary.remove_abandoned(self._folder)
        if is_resumed:
            return

        destination = self._destination
        if isinstance(destination, Path):
            has_exports = any(destination.glob("step-*"))
        else:
            has_exports = bool(destination.read(LATEST))
        if has_exports:
            logger.warning(
                "%s holds the exports of an earlier run. They are kept, and this run's are added beside them. Until "
                "its first servable save, `latest` is still the earlier run's. To keep the runs apart, use a new "
                "export_dir.",
                destination,
            )

    def add(self, saved: SavedAdapter, *, is_first: bool) -> SavedAdapter:
        """Copy the adapter to a folder of its own, and point `latest` to it if it is servable."""
        if saved.report.verdict == "unservable":
            return saved
        with log_failure(f"export {saved.report.path}"):
            store = LocalStore(self._folder if is_first else self._folder / saved.name)

            def write(name: str) -> None:
                with store.publish(name, PUBLISHED_LAST) as folder:
                    copy_to_new_folder(saved.folder, saved.manifest.files, folder, saved.manifest)

            name = _publish(store, saved, write)
            saved = saved._replace(export=store.root / name)
            if saved.report.verdict == "servable":
                with log_failure(f"point {store.root / LATEST} to {name}"):  # some file systems have no links
                    store.link(LATEST, name)
            if isinstance(self._destination, Bucket):
                self._uploads.add(f"upload {saved.export}", partial(self._upload_in_turn, saved))
        return saved

    def update(self, saved: Sequence[SavedAdapter]) -> None:
        """Record what has become known since the saves, and move `latest` back from an export that has failed."""
        exported = {adapter.export: adapter for adapter in saved if adapter.export and adapter.export.is_dir()}
        for parent in {folder.parent for folder in exported}:
            siblings = {folder: adapter for folder, adapter in exported.items() if folder.parent == parent}
            by_name = {folder.name: adapter for folder, adapter in siblings.items()}
            _update(LocalStore(parent), by_name, (parent / LATEST).resolve().name)
            if isinstance(self._destination, Bucket):
                self._uploads.add("update the manifests in the bucket", partial(self._update_bucket, siblings))

    def point_latest_to(self, export: Path) -> None:
        LocalStore(export.parent).link(LATEST, export.name)
        if isinstance(self._destination, Bucket):
            self._uploads.add("point latest to a servable export", partial(self._point_in_bucket, export))

    def _point_in_bucket(self, export: Path) -> None:
        if export in self._uploaded:
            self._bucket_for(export).link(LATEST, self._uploaded[export])

    def wait(self, seconds: float) -> None:
        """Wait for the uploads when training has ended.

        Failed uploads are tried once more, the newest first, until one fails again.
        """
        if not isinstance(self._destination, Bucket):
            return

        self._is_ending = True
        self._uploads.add("upload the exports", self._try_again)
        if not self._uploads.wait(min(seconds, UPLOAD_SECONDS)):
            logger.error("The uploads to %s have not finished. The exports are in %s.", self._destination, self._folder)

    def _bucket_for(self, export: Path) -> Bucket:
        assert isinstance(self._destination, Bucket)
        bucket = self._destination.for_uploads()
        if export.parent == self._folder:
            return bucket
        return bucket / export.parent.name

    def _upload_in_turn(self, saved: SavedAdapter) -> None:
        assert saved.export is not None
        self._missing[saved.export] = saved
        if not self._is_ending:
            self._upload(saved.export)

    def _try_again(self) -> None:
        for folder in reversed(list(self._missing)):
            if not self._upload(folder):
                return

    def _upload(self, folder: Path) -> bool:
        bucket = self._bucket_for(folder)
        saved = self._missing[folder]
        try:
            name = _publish(bucket, saved, partial(bucket.upload, folder, last=PUBLISHED_LAST))
            self._uploaded[folder] = name
            link = folder.with_name(LATEST)  # which a smoke test may have moved back
            follows_link = self._is_ending and link.is_symlink()
            is_newest = not follows_link or link.resolve() == folder
            if saved.report.verdict == "servable" and is_newest:
                bucket.link(LATEST, name)
        except OSError as error:
            logger.error("An upload failed, and training is not affected. The export is kept in %s. %s", folder, error)
            return False
        del self._missing[folder]
        return True

    def _update_bucket(self, siblings: dict[Path, SavedAdapter]) -> None:
        bucket = self._bucket_for(next(iter(siblings)))
        uploaded = {}
        for folder, adapter in siblings.items():
            if folder in self._uploaded:
                uploaded[self._uploaded[folder]] = adapter
            if folder in self._missing:
                self._missing[folder] = adapter

        if uploaded:
            latest = bucket.read(LATEST) or b""
            _update(bucket, uploaded, latest.decode(errors="replace"))


def _publish(store: Store, saved: SavedAdapter, write: Callable[[str], None]) -> str:
    """Return the name of an export that has the adapter's files, and write one if none is found.

    The names are numbered, because a step can be saved again with other weights: after resuming, by another run, or at
    the user's call.
    """
    names = NumberedNames(f"step-{saved.report.step}", ".")
    last_tried = 0
    for _ in range(_ATTEMPTS):
        free = names.free_number(store.exists)
        first_recent = last_tried or max(free - 1, 1)  # what other writers have added, or else the last export
        for number in (1, *range(first_recent, free)):
            if _holds(store, names.name(number), saved.manifest):
                return names.name(number)

        last_tried = free
        with contextlib.suppress(FileExistsError):
            write(names.name(free))
        if _holds(store, names.name(free), saved.manifest):
            return names.name(free)
    raise OSError(f"other writers took each of {_ATTEMPTS} names first")


def _holds(store: Store, name: str, manifest: Manifest) -> bool:
    with contextlib.suppress(ReadError):
        content = store.read(f"{name}/{MANIFEST_FILE}")
        return content is not None and decode_manifest(content).files == manifest.files
    return False


def _update(store: Store, exported: dict[str, SavedAdapter], latest: str) -> None:
    for name, adapter in exported.items():
        store.write(f"{name}/{MANIFEST_FILE}", encode_manifest(adapter.manifest))

    if latest in exported and exported[latest].report.verdict == "unservable":
        servable = [name for name, adapter in exported.items() if adapter.report.verdict == "servable"]
        store.link(LATEST, servable[-1] if servable else None)
