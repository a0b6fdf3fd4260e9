"""Writing the manifests of a save."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from servable_lora.artifacts.adapter import digests_in, holds_adapter
from servable_lora.artifacts.discovery import look
from servable_lora.artifacts.manifest import Manifest, write_manifest
from servable_lora.artifacts.prompt_record import SERVING_FOLDER
from servable_lora.artifacts.report import AdapterReport
from servable_lora.engines.protocol import Check
from servable_lora.storage import atomic
from servable_lora.training.log import log_failure
from servable_lora.workflows.reporting import manifest_of, reports_of


class SavedAdapter(NamedTuple):
    name: str
    check: Check
    rows: tuple[AdapterReport, ...]
    """One for each engine."""
    manifest: Manifest
    """For a copy of it."""
    parents: Sequence[Path]
    """The folders above its own that have a manifest that points to it."""
    export: Path | None = None

    @property
    def report(self) -> AdapterReport:
        """The row with the worst verdict."""
        return next(row for row in self.rows if row.verdict == self.manifest.verdict)

    @property
    def place(self) -> Path | None:
        """Where its files still are."""
        return next((path for path in (self.export, self.check.folder) if path and path.is_dir()), None)


def write_all(
    folder: Path, subfolders: Mapping[str, str], checks: Mapping[str, Check], libraries: dict[str, str]
) -> list[SavedAdapter]:
    """Beside each adapter, and in each folder that a user might give for it."""
    has_own = any(subfolders[name] == "." for name in checks) or (holds_adapter(folder) and _has_own_manifest(folder))
    first = None if has_own else next(iter(checks), None)
    places = {name: [folder / subfolders[name], *[folder] * (name == first)] for name in checks}
    return [
        write(name, check, [p for p in places[name] if p != check.folder], libraries) for name, check in checks.items()
    ]


def _has_own_manifest(folder: Path) -> bool:
    """Whether an earlier save has verified the adapter in the folder itself, which a pointer would hide."""
    manifest = look(folder, (), None).manifest
    return manifest is not None and manifest.adapter_path in (".", f"{SERVING_FOLDER}/default")


def rewrite(old: SavedAdapter, check: Check) -> SavedAdapter:
    """For an earlier checkpoint, of which more is known now."""
    with atomic.keeping_times([old.check.folder, *old.parents]):
        return write(old.name, check, old.parents, old.manifest.libraries)._replace(export=old.export)


def write(name: str, check: Check, parents: Sequence[Path], libraries: dict[str, str]) -> SavedAdapter:
    rows = reports_of(check)
    manifest = manifest_of(check, rows, ".", libraries, for_copy=True)
    with log_failure(f"write the manifest in {check.folder}"):
        if check.folder.is_dir():  # unless checkpoint rotation has deleted it since it was read
            write_manifest(check.folder, manifest_of(check, rows, ".", libraries))
            for parent in parents:
                pointer = manifest_of(check, rows, check.folder.relative_to(parent).as_posix(), libraries)
                write_manifest(parent, msgspec.structs.replace(pointer, beside=digests_in(parent)))
    return SavedAdapter(name, check, rows, manifest, parents)
