"""A release's record on disk: JSON with one line for each architecture or flag, so that a change is easy to review."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from packaging.version import InvalidVersion, Version

from servable_lora.errors import UsageError
from servable_lora.storage import atomic

T = TypeVar("T")


def releases_in(folder: Path) -> dict[Version, Path]:
    found = {}
    with contextlib.suppress(OSError):
        for file in folder.glob("*.json"):
            with contextlib.suppress(InvalidVersion):
                found[Version(file.stem)] = file
    return found


def flags_file(file: Path) -> Path:
    return file.parent / "flags" / file.name


def decode(file: Path, kind: type[T], part: msgspec.Raw | None = None) -> T:
    try:
        return msgspec.json.decode(file.read_bytes() if part is None else part, type=kind)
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
        return cls(others.pop("architectures", {}), decode(flags_file(file), dict[str, Any]), others)

    def write(self, file: Path) -> None:
        """The flags come first, because a release counts as recorded once `file` is there."""
        first = "".join(f"{json.dumps(name)}: {json.dumps(value)},\n" for name, value in self.others.items())
        atomic.write(flags_file(file), f"{_by_line(self.flags)}\n".encode())
        atomic.write(file, f'{{{first}"architectures": {_by_line(self.architectures)}}}\n'.encode())

    def changes(self, earlier: "Record") -> Iterator[str]:
        for kind, now, then in [
            ("flags", self.flags, earlier.flags),
            ("architectures", self.architectures, earlier.architectures),
        ]:
            if new := sorted(now.keys() - then.keys()):
                yield f"New {kind}: {', '.join(new)}"
            if gone := sorted(then.keys() - now.keys()):
                yield f"Removed {kind}: {', '.join(gone)}"
            for name in sorted(now.keys() & then.keys()):
                yield from (f"{name}: {change}" for change in _differences(then[name], now[name]))


def _by_line(entries: dict[str, Any]) -> str:
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in sorted(entries.items()))
    return f"{{\n{lines}\n}}"


def _differences(then: Any, now: Any, *place: str) -> Iterator[str]:
    if isinstance(then, dict) and isinstance(now, dict):
        for key in sorted((then.keys() | now.keys()) - {"forward_pass"}):
            yield from _differences(then.get(key), now.get(key), *place, key)
    elif isinstance(then or now, list):
        for verb, one, other in [("gains", now or [], then or []), ("loses", then or [], now or [])]:
            if only := [str(each) for each in one if each not in other]:
                yield f"{'.'.join(place)} {verb} {', '.join(only)}"
    elif isinstance(then or now, dict):
        yield f"{'.'.join(place)} is {'new' if now else 'gone'}"
    elif then != now:
        yield f"{'.'.join(place)} was {json.dumps(then)}, and is {json.dumps(now)}"
