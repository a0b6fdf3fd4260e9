"""A place in which finished folders are published."""

import contextlib
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from servable_lora.storage import atomic


class Store(Protocol):
    """A reader sees a published folder whole or not at all, and publishing never replaces one."""

    def path(self, name: str) -> Path:
        """Where this machine can read the folder, if it exists."""

    def publish(self, name: str) -> AbstractContextManager[Path]:
        """Give an empty folder to fill, and then publish it. One that is left empty is discarded.

        Raises `OSError` if another writer has published that name first.
        """

    def link(self, name: str, target: str | None) -> None:
        """Make `name` stand for the folder `target`, or with None remove it."""


@dataclass(frozen=True)
class LocalStore:
    root: Path

    def path(self, name: str) -> Path:
        return self.root / name

    @contextlib.contextmanager
    def publish(self, name: str) -> Iterator[Path]:
        hidden = self.root / atomic.temporary_name()
        try:
            hidden.mkdir(parents=True)
            yield hidden
            if any(hidden.iterdir()):
                hidden.replace(self.root / name)  # which fails if that folder holds anything
        finally:
            shutil.rmtree(hidden, ignore_errors=True)

    def link(self, name: str, target: str | None) -> None:
        if target is None:
            (self.root / name).unlink()
        else:
            atomic.link(self.root / name, target)
