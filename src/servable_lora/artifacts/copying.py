"""Copying an adapter's files to another folder."""

from collections.abc import Collection
from pathlib import Path

from servable_lora.artifacts.folder_names import guarding_paths
from servable_lora.artifacts.manifest import Manifest, write_manifest
from servable_lora.storage import atomic
from servable_lora.storage.permissions import no_more_open_than


def copy_files(source: Path, names: Collection[str], destination: Path, manifest: Manifest | None = None) -> None:
    """Copy each file whole or not at all, and write the manifest last."""
    for name in names:
        atomic.copy(source / name, destination / name)
    if manifest:
        write_manifest(destination, manifest)


def copy_to_new_folder(
    source: Path, names: Collection[str], destination: Path, manifest: Manifest | None = None
) -> None:
    """Do the same into a folder of our own, which is then no more open than the source."""
    with no_more_open_than(guarding_paths(source, names), destination):
        copy_files(source, names, destination, manifest)
