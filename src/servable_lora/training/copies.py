"""Serve-ready copies of a saved adapter: in `export_dir`, and in the folder that the trainer uploads."""

import contextlib
import shutil
from pathlib import Path

from servable_lora import atomic
from servable_lora.errors import ReadError
from servable_lora.manifest import MANIFEST_FILE, Manifest, read_manifest, write_manifest


def export(folder: Path, manifest: Manifest, export_dir: Path) -> Path:
    """Copy the adapter to a folder of its own, and point `latest` to it if it is servable.

    An export is never changed or removed, because vLLM reads a loaded adapter's folder again after evicting it.
    """
    export_dir.mkdir(parents=True, exist_ok=True)
    destination = _free_or_identical(export_dir, manifest)
    hidden = export_dir / atomic.temporary_name()
    try:
        if not destination.exists():
            copy_served_files(folder, manifest, hidden)
            try:
                hidden.rename(destination)
            except OSError:
                if not _holds(destination, manifest):  # or else another node's writer came first
                    raise
    finally:
        shutil.rmtree(hidden, ignore_errors=True)
    if manifest.verdict == "servable":
        atomic.link(export_dir / "latest", destination.name)
    return destination


def withdraw(export: Path, others: list[Path]) -> None:
    """If `latest` is this export, which a smoke test has failed, make it the last of the others."""
    latest = export.with_name("latest")
    if latest.resolve() != export.resolve():
        return
    if others:
        atomic.link(latest, others[-1].name)
    else:
        latest.unlink()


def copy_served_files(folder: Path, manifest: Manifest, destination: Path) -> None:
    for name in manifest.files:
        atomic.copy(folder / name, destination / name)
    write_manifest(destination, manifest)


def prepare_upload(checkpoint: Path, root: Path) -> None:
    """Trainer uploads `root` after copying a fixed list of the checkpoint's files there. Add the ones that it omits."""
    (root / MANIFEST_FILE).unlink(missing_ok=True)
    manifest = read_manifest(checkpoint)
    if manifest and (inner := read_manifest(checkpoint / manifest.adapter_path)):
        copy_served_files(checkpoint / manifest.adapter_path, inner, root / manifest.adapter_path)
        write_manifest(root, manifest)


def _free_or_identical(export_dir: Path, manifest: Manifest) -> Path:
    """A step can be saved with other weights again: after resuming, or once the best checkpoint is loaded."""
    name, attempt = f"step-{manifest.training.step if manifest.training else 0}", 1
    path = export_dir / name
    while path.exists() and not _holds(path, manifest):
        attempt += 1
        path = export_dir / f"{name}.{attempt}"
    return path


def _holds(folder: Path, manifest: Manifest) -> bool:
    with contextlib.suppress(ReadError):
        found = read_manifest(folder)
        return found is not None and found.files == manifest.files
    return False
