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
    """For these architectures, or with none for all."""
    as_record: Callable[[dict[str, Any], Record], Record]
    """From the script's reply, and the record of the release before."""
    shipped: Mapping[Version, Path]
    own_folder: Path

    def knows(self, version: str) -> bool:
        return _release(version) in self.shipped

    def keep(self, seen: dict[str, Any], folder: Path, *, is_whole: bool) -> Recorded:
        """A part of the architectures is added to what the folder has for that release."""
        version = _release(seen["version"])
        earlier = max((known for known in self.shipped if known < version), default=None)
        then = Record.read(self.shipped[earlier]) if earlier else Record({}, {}, {})
        now, file = self.as_record(seen, then), folder / f"{version}.json"
        if not is_whole:
            then.architectures = {name: each for name, each in then.architectures.items() if name in now.architectures}
        changes = list(now.changes(then)) if earlier else []
        if not is_whole:
            now.architectures = Record.read(file).architectures | now.architectures
        now.write(file)
        return Recorded(file, earlier, changes)


def _release(version: str) -> Version:
    return Version(Version(version).base_version)
