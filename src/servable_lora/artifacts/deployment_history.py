"""`servable_deployment.json`, in each copy that a server is given: where it came from, and what it has replaced.

Each switch gets a new copy, and its entry names the copy before. So the history is wherever the copies are, and can
be followed from any machine that sees them.
"""

import contextlib
import datetime
import shutil
from pathlib import Path

import msgspec

from servable_lora.artifacts.manifest import MANIFEST_FILE
from servable_lora.errors import ReadError
from servable_lora.formats.small_files import read_small
from servable_lora.storage import atomic

HISTORY_FILE = "servable_deployment.json"


class WayBack(msgspec.Struct, frozen=True):
    """A copy of an adapter that was replaced. Its weights never change."""

    here: str
    there: str
    """Where the server sees it."""


class HistoryEntry(msgspec.Struct, frozen=True):
    run: str
    """The folder, Hub id or bucket from which the adapter was first copied."""
    since: datetime.datetime | None = None
    """When `deploy` or `rollback` gave it its name."""
    previous: dict[str, WayBack | None] = {}
    """What the name meant before, by the URL of each server that was switched to this copy."""
    arguments: dict[str, str] = {}
    """The `base` and the servers' flags that the deployment was given, which going back needs too."""
    servers: tuple[str, ...] = ()
    """The URLs of the servers that were given it: under its name, under its versioned name, or as a way back."""
    is_in_command: bool = False
    """Whether `serve` has put it into a command, which needs it again at each start of the server."""

    def previous_on(self, url: str) -> WayBack | None:
        """The URL may be spelt in another way than in the deployment, if all servers had the same adapter."""
        if url in self.previous:
            return self.previous[url]
        all_previous = set(self.previous.values())
        return all_previous.pop() if len(all_previous) == 1 else None


def read_entry(copy: Path) -> HistoryEntry | None:
    with contextlib.suppress(OSError, ValueError, ReadError, RecursionError):
        return msgspec.json.decode(read_small(copy / HISTORY_FILE), type=HistoryEntry)
    return None


def write_entry(copy: Path, entry: HistoryEntry) -> None:
    atomic.write(copy / HISTORY_FILE, msgspec.json.format(msgspec.json.encode(entry)) + b"\n")
    with atomic.unless_unsupported():
        shutil.copymode(copy / MANIFEST_FILE, copy / HISTORY_FILE)  # so that it is no more open than the rest
