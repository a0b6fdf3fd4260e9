"""Copies of saved adapters in `export_dir`.

An export's files are never changed or removed, because a server reads an adapter's folder again after evicting it.
"""

import bisect
import contextlib
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from servable_lora.artifacts.manifest import PUBLISHED_LAST, Manifest, read_manifest, write_manifest
from servable_lora.errors import ReadError
from servable_lora.storage import atomic, temporary
from servable_lora.storage.store import LocalStore, Store
from servable_lora.training.log import log_failure, logger
from servable_lora.training.saving.manifests import SavedAdapter

LATEST = "latest"
_ATTEMPTS = 100


def prepare(export_dir: Path, *, is_resumed: bool) -> None:
    temporary.remove_abandoned(export_dir)
    if not is_resumed and any(export_dir.glob("step-*")):
        logger.warning(
            "%s holds the exports of an earlier run. They are kept, and this run's are added beside them. Until its "
            "first servable save, `latest` is still the earlier run's. To keep the runs apart, use a new export_dir.",
            export_dir,
        )


def export(saved: SavedAdapter, export_dir: Path | None, *, is_first: bool) -> SavedAdapter:
    """Copy the adapter to a folder of its own, and point `latest` to it if it is servable."""
    if export_dir is None or saved.report.verdict == "unservable":
        return saved
    with log_failure(f"export {saved.report.path}"):
        store = LocalStore(export_dir if is_first else export_dir / saved.name)
        name = _publish(store, saved)
        if saved.report.verdict == "servable":
            with log_failure(f"point {store.path(LATEST)} to {name}"):  # some file systems have no links
                store.link(LATEST, name)
        return saved._replace(export=store.path(name))
    return saved


def _publish(store: Store, saved: SavedAdapter) -> str:
    """A step can be saved with other weights again: after resuming, by another run, or at the user's call."""

    def name(number: int) -> str:
        return f"step-{saved.report.step}" + f".{number}" * (number > 1)

    def is_free(number: int) -> bool:
        return not os.path.lexists(store.path(name(number)))

    checked = 0
    for _ in range(_ATTEMPTS):
        limit = next(2**power for power in itertools.count() if is_free(2**power))
        free = bisect.bisect_left(range(limit), True, lo=1, key=is_free)
        since = range(checked or max(free - 1, 1), free)  # what other writers have added meanwhile, or else the last
        if same := next((n for n in (1, *since) if _holds(store.path(name(n)), saved.manifest)), None):
            return name(same)
        with contextlib.suppress(FileExistsError), store.publish(name(checked := free), PUBLISHED_LAST) as folder:
            copy_served_files(saved.check.folder, saved.manifest, folder)
        if _holds(store.path(name(free)), saved.manifest):
            return name(free)
    raise OSError(f"other writers took each of {_ATTEMPTS} names first")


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
    """Record the probes and the smoke tests' results, and move `latest` back from an export that has failed."""
    exported = {each.export: each for each in saved if each.export and each.export.is_dir()}
    for folder, each in exported.items():
        if each.check.smoke or each.check.probe:
            write_manifest(folder, each.manifest)
        if each.report.verdict == "unservable" and folder.with_name(LATEST).resolve() == folder.resolve():
            good = [p.name for p, e in exported.items() if p.parent == folder.parent and e.report.verdict == "servable"]
            LocalStore(folder.parent).link(LATEST, good[-1] if good else None)
