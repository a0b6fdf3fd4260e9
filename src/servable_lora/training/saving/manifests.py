"""Writing the manifests of a save, and the same verdict into its model cards."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from servable_lora.artifacts import model_card
from servable_lora.artifacts.adapter import digests_in, holds_adapter
from servable_lora.artifacts.discovery import look
from servable_lora.artifacts.manifest import Manifest, write_manifest
from servable_lora.artifacts.prompt_record import SERVING_FOLDER
from servable_lora.artifacts.report import AdapterReport
from servable_lora.rules import Check
from servable_lora.storage import atomic
from servable_lora.training.log import log_failure
from servable_lora.training.saving.card_section import card_section
from servable_lora.workflows.reporting import manifest_of, reports_of


class SavedAdapter(NamedTuple):
    name: str
    checks: Sequence[Check]
    """One check for each engine."""
    rows: tuple[AdapterReport, ...]
    manifest: Manifest
    """The manifest that a copy of the adapter gets."""
    parents: Sequence[Path]
    """The folders above its own that have a manifest that points to it."""
    cards: Mapping[Path, Sequence[str]]
    """Our section of the model card in each of these folders."""
    export: Path | None = None

    @property
    def folder(self) -> Path:
        return self.checks[0].folder

    @property
    def report(self) -> AdapterReport:
        """Return the row with the worst verdict."""
        return next(row for row in self.rows if row.verdict == self.manifest.verdict)

    @property
    def place(self) -> Path | None:
        """Return the folder that still has the adapter's files, if there is one."""
        for path in (self.export, self.folder):
            if path and path.is_dir():
                return path
        return None


def with_replaced(adapters: Sequence[SavedAdapter], new: SavedAdapter) -> list[SavedAdapter]:
    return [new if adapter.folder == new.folder else adapter for adapter in adapters]


def write_all(
    folder: Path, subfolders: Mapping[str, str], adapters: Mapping[str, Sequence[Check]], libraries: dict[str, str]
) -> list[SavedAdapter]:
    """Write a manifest beside each adapter, and in each folder that a user might give for it."""
    is_saved_here = any(subfolders[name] == "." for name in adapters)
    needs_pointer = not is_saved_here and not (holds_adapter(folder) and _has_own_manifest(folder))
    saved = []
    for name, checks in adapters.items():
        places = [folder / subfolders[name]]
        if needs_pointer:  # it points to the first adapter
            places.append(folder)
            needs_pointer = False
        parents = [place for place in places if place != checks[0].folder]
        saved.append(write(name, checks, parents, libraries))
    return saved


def _has_own_manifest(folder: Path) -> bool:
    """Whether an earlier save has verified the adapter in the folder itself, which a pointer would hide."""
    manifest = look(folder, (), None).manifest
    return manifest is not None and manifest.adapter_path in (".", f"{SERVING_FOLDER}/default")


def rewrite(old: SavedAdapter, checks: Sequence[Check]) -> SavedAdapter:
    """Write the manifests of an earlier checkpoint again, now that more is known about it."""
    with atomic.keeping_times([old.folder, *old.parents]):
        new = write(old.name, checks, old.parents, old.manifest.libraries)
    return new._replace(export=old.export)


def write(name: str, checks: Sequence[Check], parents: Sequence[Path], libraries: dict[str, str]) -> SavedAdapter:
    folder = checks[0].folder
    rows = reports_of(checks)
    manifest = manifest_of(checks, rows, ".", libraries, for_copy=True)
    written = {}
    with log_failure(f"write the manifest in {folder}"):
        if folder.is_dir():  # unless checkpoint rotation has deleted it since it was read
            own = manifest_of(checks, rows, ".", libraries)
            write_manifest(folder, own)
            written[folder] = own
            for parent in parents:
                pointer = manifest_of(checks, rows, folder.relative_to(parent).as_posix(), libraries)
                write_manifest(parent, msgspec.structs.replace(pointer, beside=digests_in(parent)))
                written[parent] = pointer

    cards = {}
    with log_failure("add the verdict to the model card"):
        for place, its_manifest in written.items():
            cards[place] = card_section(rows, its_manifest)
            model_card.write_section(place, cards[place])
    return SavedAdapter(name, checks, rows, manifest, parents, cards)
