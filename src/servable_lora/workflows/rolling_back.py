"""`rollback`: give a name back to the adapter that it meant before. It switches first, and checks afterwards."""

import contextlib
import posixpath
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from servable_lora.artifacts.deployment_history import HistoryEntry, WayBack, read_entry
from servable_lora.artifacts.evidence import Reference
from servable_lora.artifacts.folder_names import copy_of, without_number
from servable_lora.artifacts.report import OnServer, Report
from servable_lora.engines.choice import EngineChoices
from servable_lora.errors import NotRunError, UsageError
from servable_lora.rules import live_rules
from servable_lora.rules.rule import Observation
from servable_lora.smoke import reference
from servable_lora.smoke.server_session import Clock, ServerSession
from servable_lora.storage import temporary
from servable_lora.storage.paths import StrPath, expanded
from servable_lora.workflows import copies
from servable_lora.workflows.deploying import arguments_to_repeat, check_destination
from servable_lora.workflows.measuring import checks_for
from servable_lora.workflows.on_server import failure, row_without_files
from servable_lora.workflows.reading import Reader
from servable_lora.workflows.replica import NameState, Replica
from servable_lora.workflows.rollout import FailedError, Rollout, RolloutOptions
from servable_lora.workflows.served_folders import location_of
from servable_lora.workflows.server_paths import ServerPaths
from servable_lora.workflows.switching import Spelling


def rollback(
    name: str,
    *,
    to: Sequence[str] | str,
    copy_to: StrPath | None = None,
    server_path: StrPath | None = None,
    base: StrPath | None = None,
    vllm_args: str | None = None,
    sglang_args: str | None = None,
    timeout: float = 600,
    on_step: Callable[[str], None] | None = None,
) -> Report:
    """Undo the last deployment of a name. Each further call goes one more deployment back.

    The name is switched on all servers or on none. It is then compared with the trained model, and stays switched
    whatever that shows.

    Args:
        name: The name that `deploy` was given.
        to: As for `deploy`.
        copy_to: The folder with the copies that `deploy` has made, if the servers have mounted it at `server_path`.
        server_path: Where the servers see `copy_to`.
        base: As for `verify`. This and the flags are by default those of the last deployment.
        vllm_args: As for `deploy`.
        sglang_args: As for `deploy`.
        timeout: As for `deploy`.
        on_step: As for `deploy`.

    Returns:
        A row for each server. Its `server.changed` says whether the name was switched.

    Raises:
        UsageError: An argument is wrong, or a copy cannot be written.
    """
    choices = EngineChoices.of(vllm_args=vllm_args, sglang_args=sglang_args)
    urls = check_destination(to, name=name, server_path=server_path, copy_to=copy_to, timeout=timeout)
    if server_path and not copy_to:
        raise UsageError("--server-path is where the servers see the copies. Pass their folder here with --copy-to.")
    paths = ServerPaths()
    if copy_to:
        place = expanded(copy_to).resolve()
        paths = ServerPaths.of(place, server_path, place)

    sessions = [ServerSession(url, choices, Clock(timeout)) for url in urls]
    found = [_find_previous(session, name, paths) for session in sessions]
    targets = [each for each in found if isinstance(each, _Previous)]
    if len(targets) < len(found):
        return _nothing_done(sessions, found)
    if len({without_number(target.folder) for target in targets}) > 1:
        raise UsageError(f"These servers had different adapters as {name}. Roll them back one at a time.")

    target = targets[0]
    arguments = target.replaced_by.arguments | arguments_to_repeat(base, choices)
    choices = EngineChoices.of(**arguments)
    reader = Reader(arguments.get("base"))
    location = location_of(target.folder)
    check = checks_for(reader.read_one(location), choices)[0]

    place = target.folder.parent
    paths = ServerPaths(place, posixpath.dirname(target.there))
    replicas = [Replica(ServerSession(url, choices, Clock(timeout)), check, name, paths, None) for url in urls]
    rollout = _Rollback(replicas, name, place, reader, RolloutOptions(arguments, on_step=on_step))
    rollout.targets = targets
    rollout.run(location)
    return rollout.report()


class _Previous(NamedTuple):
    """The copy that a name meant on one server before its last deployment."""

    folder: Path
    there: str
    replaced_by: HistoryEntry
    listed: str
    """The path that the server lists for the name now."""


def _find_previous(session: ServerSession, name: str, paths: ServerPaths) -> _Previous | Observation:
    try:
        with session.step():
            session.connect()
            listed = session.client.adapters().get(name)
    except NotRunError as error:
        return failure(error)

    if listed is None:
        return live_rules.nothing_to_go_back_to(name, "the server has no adapter of that name")
    entry = read_entry(paths.from_server(Spelling.of(listed).folder))
    if entry is None:
        return live_rules.nothing_to_go_back_to(name, f"{listed} is not a copy that deploy has made on this machine")
    way_back = entry.previous_on(session.url)
    if way_back is None:
        return live_rules.nothing_to_go_back_to(name, "its history has no earlier adapter")

    for folder in (paths.from_server(way_back.there), Path(way_back.here)):
        if copy_of(folder):
            return _Previous(folder, way_back.there, entry, listed)
    return live_rules.nothing_to_go_back_to(name, f"the earlier adapter's copy {way_back.here} is gone")


def _nothing_done(sessions: Sequence[ServerSession], found: Sequence[_Previous | Observation]) -> Report:
    rows = []
    for session, result in zip(sessions, found, strict=True):
        reason = result if isinstance(result, Observation) else live_rules.not_deployed()
        rows.append(row_without_files(session, OnServer(session.url), reason))
    return Report(tuple(rows))


class _Rollback(Rollout):
    """A deployment whose test comes after the switch."""

    targets: Sequence[_Previous]
    """For each replica, what it goes back to."""

    def _give_name(self, versions: copies.Copies) -> None:
        listed = [replica.before.get(self._name) for replica in self.replicas]
        if listed != [target.listed for target in self.targets]:
            self.replicas[0].note(failure(self.replicas[0].overtaken()))
            raise FailedError

        copy = self._add_copy(versions)
        with temporary.hidden_folder(self._place) as scratch:
            self._each(self.replicas, lambda replica: replica.get_ready(versions, copy, scratch, self._reader))
            self._switch(versions, copy)
            self._test(copy, reference.recorded(versions.check))

    def _test(self, copy: Path, trained: Reference) -> None:
        """Neither a failed test nor an interrupt may bring back the adapter that has just been replaced."""
        switched = [replica for replica in self.replicas if replica.state is NameState.SWITCHED]
        try:
            for replica in switched:
                with contextlib.suppress(FailedError):
                    self._each([replica], lambda each: each.try_adapter(copy, trained))
        except (KeyboardInterrupt, SystemExit):
            interrupted = NotRunError("The test after the switch was interrupted.", "Run `servable-lora audit`.")
            for replica in switched:
                if replica.check.evidence.smoke is None:
                    replica.note(failure(interrupted))

    def _ways_back(self, switching: Sequence[Replica]) -> dict[str, WayBack | None]:
        """Return those of the adapter that comes back, so that another rollback goes further back."""
        ways = {}
        for replica, target in zip(self.replicas, self.targets, strict=True):
            entry = read_entry(target.folder)
            ways[replica.session.url] = entry.previous_on(replica.session.url) if entry else None
        return ways
