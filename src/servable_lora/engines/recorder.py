"""Adding a release to an engine's records, from what a script has seen in that release's interpreter."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from packaging.version import Version

from servable_lora.engines.record_files import Record


class Recorded(NamedTuple):
    file: Path
    earlier: Version | None
    changes: list[str]


class Recorder(NamedTuple):
    script: Path
    request: Callable[[Sequence[str]], object]
    """Builds the script's request for the given architectures, or for all of them if none is given."""
    as_record: Callable[[dict[str, Any], Record], Record]
    """Builds a record from the script's reply and the record of the release before."""
    shipped: Mapping[Version, Path]
    own_folder: Path

    def knows(self, version: str) -> bool:
        return _release(version) in self.shipped

    def keep(self, seen: dict[str, Any], folder: Path, *, is_whole: bool) -> Recorded:
        """Write the record of what the script has `seen` into `folder`.

        If that covers only some architectures, they are added to those that the folder has for this release.
        """
        version = _release(seen["version"])
        earlier = max((known for known in self.shipped if known < version), default=None)
        previous = Record({}, {}, {})
        if earlier:
            previous = Record.read(self.shipped[earlier])
        record = self.as_record(seen, previous)

        if not is_whole:
            previous.architectures = {
                name: entry for name, entry in previous.architectures.items() if name in record.architectures
            }
        changes = list(record.changes(previous)) if earlier else []

        file = folder / f"{version}.json"
        if not is_whole:
            record.architectures = Record.read(file).architectures | record.architectures
        record.write(file)
        return Recorded(file, earlier, changes)


def _release(version: str) -> Version:
    return Version(Version(version).base_version)
