"""Keeping the adapter that a deployment replaces, so that going back gives exactly the weights that were live."""

import os
from pathlib import Path
from typing import NamedTuple

from servable_lora.artifacts.deployment_history import WayBack
from servable_lora.artifacts.discovery import Location, look
from servable_lora.artifacts.folder_names import copy_of
from servable_lora.errors import HttpError, NotVisibleError, ReadError
from servable_lora.smoke.server_session import ServerSession, may_be_asked
from servable_lora.smoke.server_test import ServerTest
from servable_lora.workflows import copies
from servable_lora.workflows.on_server import check_for_server
from servable_lora.workflows.reading import Reader
from servable_lora.workflows.server_paths import ServerPaths


class NoWayBackError(Exception):
    """The adapter that is being replaced cannot be kept. The error's text is the reason."""


class WayBackKeeper(NamedTuple):
    session: ServerSession
    paths: ServerPaths
    reader: Reader
    place: Path
    """The folder for copies."""

    def keep(self, name: str, there: str) -> WayBack:
        """Copy the adapter that the server has loaded from `there`. Raises `NoWayBackError` if there is no way back.

        Any folder but our own copies may have been saved again since, or may be later. Call it before any other load,
        which could make the server read that folder again.
        """
        here = self.paths.from_server(there)
        if not os.path.isdir(here):  # noqa: PTH112
            here = Path(there)
        if not (here.is_absolute() and os.path.isdir(here)):  # noqa: PTH112
            raise NoWayBackError("that folder is not on this machine")
        if copy_of(here):
            copies.note_servers(here, [self.session.url])
            return WayBack(str(here), there)

        location = look(here, (), None)
        if location.folder != here:  # the server reads this very folder, whatever a manifest in it points to
            location = Location(here, here)
        check = check_for_server(self.session, self.reader.read_one(location), location.manifest)
        if not may_be_asked(check):
            raise NoWayBackError("what that folder holds now is not servable")

        versions = copies.Copies(self.place, copies.versioned_name(name, check), check)
        test = ServerTest(self.session.client, None, server_path=self.paths.on_server)
        try:
            copy = versions.without_history()
            copies.note_servers(copy, [self.session.url])
            is_live = test.is_loaded_as(check.in_folder(copy), name)
        except (OSError, ReadError, NotVisibleError, HttpError):
            raise NoWayBackError("no copy of that folder could be tried on the server") from None
        if not is_live:
            raise NoWayBackError("that folder has been saved again since")
        return WayBack(str(copy), self.paths.on_server(copy))
