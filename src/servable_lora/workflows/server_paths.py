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
    """Where the server has `here`. It is None if all paths are the same on both sides."""

    @classmethod
    def of(cls, path: StrPath, server_path: StrPath | None, otherwise: Path) -> "ServerPaths":
        """Return the mapping in which the server sees `path` as `server_path`.

        `otherwise` is the folder to use if `path` is a file or a download.
        """
        if server_path is None:
            return cls()

        here = expanded(path).absolute()
        there = Path(posixpath.normpath(server_path))
        if not here.is_dir():
            here = otherwise.absolute()

        is_same_link = here.is_symlink() and here.name == there.name
        if is_same_link:
            here = here.parent.resolve() / here.name
        else:
            here = here.resolve()
        return cls(here, there.as_posix())

    def on_server(self, folder: Path) -> str:
        """Return the server's path for a folder on this machine."""
        if self.there is None:
            return str(folder)
        relative = Path(os.path.relpath(folder, self.here)).as_posix()
        return posixpath.normpath(f"{self.there}/{relative}")

    def from_server(self, path: str) -> Path:
        """Return this machine's folder for a path on the server.

        What is beside `there` is taken to be beside `here`, as the checkpoints of a run are.
        """
        if self.there:
            top = posixpath.dirname(self.there).rstrip("/") or self.there
            if path.startswith(f"{top}/"):
                relative = posixpath.relpath(path, self.there)
                return Path(os.path.normpath(self.here / relative))
        if path == self.there:
            return self.here
        return Path(path)

    def may_have_gone(self, path: str) -> bool:
        """Whether the server's path is missing from a folder that this machine has.

        A path that is wholly unknown here is likely a container's.
        """
        with contextlib.suppress(OSError, ValueError):
            folder = self.from_server(path)
            if not folder.is_absolute() or folder.exists():
                return False
            return any(parent.exists() for parent in folder.parents[:-1])
        return False
