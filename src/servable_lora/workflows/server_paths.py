"""This machine's folders as a server sees them, and the server's as they are here."""

import contextlib
import os
import posixpath
from dataclasses import dataclass
from pathlib import Path

from servable_lora.storage.paths import StrPath, expanded


@dataclass(frozen=True)
class ServerPaths:
    here: Path = Path("/")
    there: str | None = None
    """Where the server has `here`. None if all paths are the same on both sides."""

    @classmethod
    def of(cls, path: StrPath, server_path: StrPath | None, otherwise: Path) -> "ServerPaths":
        """`otherwise` is the folder for a `path` that is a file or a download."""
        if server_path is None:
            return cls()
        here = expanded(path).absolute()
        there = Path(posixpath.normpath(server_path))
        here = here if here.is_dir() else otherwise.absolute()
        is_same_link = here.is_symlink() and here.name == there.name
        return cls(here.parent.resolve() / here.name if is_same_link else here.resolve(), there.as_posix())

    def on_server(self, folder: Path) -> str:
        if self.there is None:
            return str(folder)
        return posixpath.normpath(f"{self.there}/{Path(os.path.relpath(folder, self.here)).as_posix()}")

    def from_server(self, path: str) -> Path:
        """What is beside `there` is taken to be beside `here`, as the checkpoints of a run are."""
        if self.there and path.startswith(f"{posixpath.dirname(self.there).rstrip('/') or self.there}/"):
            return Path(os.path.normpath(self.here / posixpath.relpath(path, self.there)))
        return self.here if path == self.there else Path(path)

    def may_have_gone(self, path: str) -> bool:
        """From a place that this machine has. A path that is wholly unknown here is likely a container's."""
        with contextlib.suppress(OSError, ValueError):
            folder = self.from_server(path)
            return folder.is_absolute() and not folder.exists() and any(each.exists() for each in folder.parents[:-1])
        return False
