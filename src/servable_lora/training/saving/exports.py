"""Copies of saved adapters in `export_dir`.

An export's files are never changed or removed, because a server reads an adapter's folder again after evicting it.
"""

import contextlib
import itertools
from collections.abc import Sequence
from pathlib import Path

from servable_lora.artifacts.manifest import Manifest, read_manifest, write_manifest
from servable_lora.errors import ReadError
from servable_lora.storage import atomic
from servable_lora.storage.store import LocalStore, Store
from servable_lora.training.log import log_failure
from servable_lora.training.saving.manifests import SavedAdapter

LATEST = "latest"


def export(saved: SavedAdapter, export_dir: Path | None, *, is_first: bool) -> SavedAdapter:
    """Copy the adapter to a folder of its own, and point `latest` to it if it is servable."""
    if export_dir is None or saved.report.verdict == "unservable":
        return saved
    with log_failure(f"export {saved.report.path}"):
        store = LocalStore(export_dir if is_first else export_dir / saved.name)
        name = _publish(store, saved)
        if saved.report.verdict == "servable":
            store.link(LATEST, name)
        return saved._replace(export=store.path(name))
    return saved


def _publish(store: Store, saved: SavedAdapter) -> str:
    """A step can be saved with other weights again: after resuming, or once the best checkpoint is loaded."""
    stem = f"step-{saved.report.step}"
    names = itertools.chain([stem], (f"{stem}.{number}" for number in itertools.count(2)))
    name = next(name for name in names if not store.path(name).exists() or _holds(store.path(name), saved.manifest))
    try:
        if not store.path(name).exists():
            with store.publish(name) as folder:
                copy_served_files(saved.check.folder, saved.manifest, folder)
    except OSError:
        if not _holds(store.path(name), saved.manifest):  # or else another node's writer came first
            raise
    return name


def _holds(folder: Path, manifest: Manifest) -> bool:
    with contextlib.suppress(ReadError):
        found = read_manifest(folder)
        return found is not None and found.files == manifest.files
    return False


def copy_served_files(folder: Path, manifest: Manifest, destination: Path) -> None:
    for name in manifest.files:
        atomic.copy(folder / name, destination / name)
    write_manifest(destination, manifest)


def update(saved: Sequence[SavedAdapter]) -> None:
    """After the smoke tests: record their results, and move `latest` back from an export that has failed."""
    exported = {each.export: each for each in saved if each.export and each.export.is_dir()}
    for folder, each in exported.items():
        if each.check.smoke:
            write_manifest(folder, each.manifest)
        if each.report.verdict == "unservable" and folder.with_name(LATEST).resolve() == folder.resolve():
            good = [p.name for p, e in exported.items() if p.parent == folder.parent and e.report.verdict == "servable"]
            LocalStore(folder.parent).link(LATEST, good[-1] if good else None)
