"""Copying an adapter's files to another folder."""

import os
from collections.abc import Collection
from pathlib import Path

from servable_lora.artifacts.folder_names import guarding_paths
from servable_lora.artifacts.manifest import Manifest, write_manifest
from servable_lora.storage import atomic
from servable_lora.storage.permissions import close_like, no_more_open_than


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


def link_to_new_folder(source: Path, names: Collection[str], destination: Path) -> None:
    """Keep the files for a short time, where possible as hard links, which take no time and no space."""
    close_like(guarding_paths(source, names), destination)  # and not the files: a link has the mode of its original
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source / name, destination / name)
        except OSError:
            copy_files(source, [name], destination)
