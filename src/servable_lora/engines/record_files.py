"""A release's record on disk: JSON with one line for each architecture or flag, so that a change is easy to review."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
from packaging.version import InvalidVersion, Version

from servable_lora.errors import UsageError
from servable_lora.storage import atomic

T = TypeVar("T")


def releases_in(folder: Path) -> dict[Version, Path]:
    releases = {}
    with contextlib.suppress(OSError):
        for file in folder.glob("*.json"):
            with contextlib.suppress(InvalidVersion):
                releases[Version(file.stem)] = file
    return releases


def flags_file(file: Path) -> Path:
    return file.parent / "flags" / file.name


def decode(file: Path, kind: type[T], part: msgspec.Raw | None = None) -> T:
    """Decode a record's file as `kind`, or only a `part` that was read from that file before."""
    try:
        raw = file.read_bytes() if part is None else part
        return msgspec.json.decode(raw, type=kind)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"The record {file} cannot be read ({error}). Delete it, and record that release again."
        ) from None


@dataclass
class Record:
    architectures: dict[str, Any]
    flags: dict[str, Any]
    others: dict[str, Any]

    @classmethod
    def read(cls, file: Path) -> "Record":
        if not file.exists():
            return cls({}, {}, {})
        others = decode(file, dict[str, Any])
        architectures = others.pop("architectures", {})
        flags = decode(flags_file(file), dict[str, Any])
        return cls(architectures, flags, others)

    def write(self, file: Path) -> None:
        """Write the flags' file and then `file`, because a release counts as recorded once `file` is there."""
        others = "".join(f"{json.dumps(name)}: {json.dumps(value)},\n" for name, value in self.others.items())
        atomic.write(flags_file(file), f"{_by_line(self.flags)}\n".encode())
        atomic.write(file, f'{{{others}"architectures": {_by_line(self.architectures)}}}\n'.encode())

    def changes(self, earlier: "Record") -> Iterator[str]:
        yield from _section_changes("flags", earlier.flags, self.flags)
        yield from _section_changes("architectures", earlier.architectures, self.architectures)


def _section_changes(kind: str, before: dict[str, Any], after: dict[str, Any]) -> Iterator[str]:
    added = sorted(after.keys() - before.keys())
    if added:
        yield f"New {kind}: {', '.join(added)}"

    removed = sorted(before.keys() - after.keys())
    if removed:
        yield f"Removed {kind}: {', '.join(removed)}"

    for name in sorted(after.keys() & before.keys()):
        for change in _differences(before[name], after[name]):
            yield f"{name}: {change}"


def _by_line(entries: dict[str, Any]) -> str:
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in sorted(entries.items()))
    return f"{{\n{lines}\n}}"


def _differences(before: Any, after: Any, *place: str) -> Iterator[str]:
    """Yield a line for each difference between two JSON values. `place` holds the keys that lead to them."""
    if isinstance(before, dict) and isinstance(after, dict):
        for key in sorted((before.keys() | after.keys()) - {"forward_pass"}):
            yield from _differences(before.get(key), after.get(key), *place, key)
        return

    path = ".".join(place)
    present = before or after
    if isinstance(present, list):
        yield from _list_differences(path, before or [], after or [])
    elif isinstance(present, dict):
        state = "gone" if after is None else "new"
        yield f"{path} is {state}"
    elif before != after:
        yield f"{path} was {json.dumps(before)}, and is {json.dumps(after)}"


def _list_differences(path: str, before: list[object], after: list[object]) -> Iterator[str]:
    gained = [str(item) for item in after if item not in before]
    if gained:
        yield f"{path} gains {', '.join(gained)}"

    lost = [str(item) for item in before if item not in after]
    if lost:
        yield f"{path} loses {', '.join(lost)}"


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
