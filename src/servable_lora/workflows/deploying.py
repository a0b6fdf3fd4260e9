"""`deploy`: give an adapter a name on running servers, on all of them or on none."""

import contextlib
import dataclasses
import json
import os
import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from servable_lora.artifacts.discovery import Location, locate_last
from servable_lora.artifacts.evidence import Reference
from servable_lora.artifacts.folder_names import name_by_run
from servable_lora.artifacts.manifest import read_manifest
from servable_lora.artifacts.report import OnServer, Report
from servable_lora.engines.choice import EngineChoices
from servable_lora.errors import NotRunError, ReadError, UsageError
from servable_lora.formats.chat_files import ChatSource, OwnChat, read_chats
from servable_lora.rules import live_rules
from servable_lora.smoke import reference
from servable_lora.smoke.server_session import Clock, ServerSession, may_be_asked
from servable_lora.smoke.settings import check_timeout, check_url
from servable_lora.storage import temporary
from servable_lora.storage.object_storage import is_url
from servable_lora.storage.paths import StrPath, expanded
from servable_lora.workflows import copies, deployment_lock
from servable_lora.workflows.measuring import checks_for
from servable_lora.workflows.on_server import failure, row
from servable_lora.workflows.reading import NamedProgress, Reader
from servable_lora.workflows.repair_command import RepairCommands
from servable_lora.workflows.replica import NameState, Replica, StoppedError
from servable_lora.workflows.server_paths import ServerPaths


def deploy(
    path: StrPath,
    *,
    to: Sequence[str] | str,
    name: str | None = None,
    server_path: StrPath | None = None,
    base: StrPath | None = None,
    vllm_args: str | None = None,
    copy_to: StrPath | None = None,
    timeout: float = 600,
    trust_remote_code: bool = False,
    progress: NamedProgress | None = None,
    sglang_args: str | None = None,
    chats: ChatSource | None = None,
) -> Report:
    """Load an adapter into running servers, compare it with the trained model, and only then give it its name.

    If that fails on any server, or is interrupted, every server answers as it did before.

    Args:
        path: An adapter's folder, Hub id or bucket. A training run's folder stands for its last adapter.
        to: The URL of each replica of vLLM or SGLang. Their key goes in `VLLM_API_KEY`, or in `SGLANG_API_KEY` and
            `SGLANG_ADMIN_API_KEY`.
        name: The `model` with which requests get it. By default, the name of its run's folder.
        server_path: Where the servers see `path`, or `copy_to` if that is given.
        base: As for `verify`.
        vllm_args: The servers' flags, which vLLM does not show.
        copy_to: The folder for the copy that the servers read. By default `_deployed`, beside the run's folder.
        timeout: The seconds that each server gets for each step.
        trust_remote_code: Whether code that comes with the base may run, if the manifest has no probe.
        progress: As for `verify`.
        sglang_args: Flags of SGLang servers. They show those that the rules read by themselves.
        chats: Your own conversations, as for `compare`.

    Returns:
        A row for each server. The verdict is `servable` only if `name` now means this adapter on all of them.

    Raises:
        UsageError: An argument is wrong, or the copy cannot be written.
    """
    choices = EngineChoices.of(vllm_args=vllm_args, sglang_args=sglang_args)
    urls = check_destination(to, name=name, server_path=server_path, copy_to=copy_to, timeout=timeout)
    if not os.fspath(path):
        raise UsageError("The path is empty. Pass an adapter's folder or the output folder of a training run.")
    own_chats = read_chats(chats)

    reader = Reader(base, progress)
    location = locate_last(path, or_checkpoint=True)
    (facts,) = reader.read_found(path, [location])
    check = checks_for(facts, choices)[0]
    if facts.is_merged:
        raise UsageError(
            f"{path} is a merged model, which cannot be loaded into a running server. Use `{check.engine.key} serve`."
        )

    folder = facts.folder.resolve()
    name = name or name_by_run(folder)
    own_copy = None
    if copy_to:
        place = expanded(copy_to).resolve()
        paths = ServerPaths.of(place, server_path, place)
    else:
        place = copies.usual_place(folder, inside_run=bool(server_path))
        paths = ServerPaths.of(path, server_path, location.home)
        if server_path:
            own_copy = paths.on_server(folder)

    replicas = [Replica(ServerSession(url, choices, Clock(timeout)), check, name, paths, own_copy) for url in urls]
    deployment = _Deployment(replicas, name, place, reader, trust_remote_code, own_chats)
    try:
        with deployment_lock.in_turn(name, urls, timeout):
            deployment.run(location)
    except NotRunError as error:
        for replica in replicas:
            replica.note(failure(error))
    return _report(deployment, RepairCommands(reader, base), _flags_to_repeat(base, choices))


def _flags_to_repeat(base: StrPath | None, choices: EngineChoices) -> list[str]:
    """Return the arguments that the command for going back needs too."""
    flags = []
    if base:
        flags += ["--base", str(base)]
    for option, words in choices.given_flags().items():
        flags += [option, shlex.join(words)]
    return flags


def _report(deployment: "_Deployment", commands: RepairCommands, flags: list[str]) -> Report:
    rows = []
    for replica in deployment.replicas:
        report = row(replica.check, deployment.outcome(replica, flags))
        if replica.check.evidence.smoke is None:
            (report,) = commands.add_to([report], [replica.check])
        rows.append(report)
    return Report(tuple(rows))


def check_destination(
    to: Sequence[str] | str, *, name: str | None, server_path: StrPath | None, copy_to: StrPath | None, timeout: float
) -> list[str]:
    """Check the arguments that say where to deploy, and return the URLs."""
    if isinstance(to, list | tuple):
        urls = [str(url) for url in to]
    else:
        urls = [str(to)]
    if not urls:
        raise UsageError("Name at least one server to deploy to.")
    for url in urls:
        check_url(url)

    if name is not None and not _is_valid_name(name):
        raise UsageError(f"{name!r} cannot be an adapter's name. Use up to 64 letters, digits and ._-/:@+ characters.")
    if server_path is not None and not str(server_path).startswith("/"):
        raise UsageError(f"The server's path is {server_path!r}. It must be absolute, such as /adapters/pirate.")
    if not isinstance(copy_to, str | os.PathLike | None) or is_url(copy_to):
        raise UsageError(f"The copy cannot go to {copy_to!r}. Servers load adapters only from folders.")
    check_timeout(timeout)

    plain_urls = [url.rstrip("/").removesuffix("/v1") for url in urls]
    return list(dict.fromkeys(plain_urls))


def _is_valid_name(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(r"\w[\w.:@/+-]{0,63}", name) is not None


class _FailedError(Exception):
    """The deployment has failed. The replicas' findings say why."""


class _Deployment:
    """The steps of one deployment, each taken on every replica before the next."""

    def __init__(
        self,
        replicas: list[Replica],
        name: str,
        place: Path,
        reader: Reader,
        trust_remote_code: bool,
        chats: tuple[OwnChat, ...],
    ) -> None:
        self.replicas = replicas
        self._name = name
        self._place = place
        self._reader = reader
        self._trust_remote_code = trust_remote_code
        self._chats = chats
        self._versioned_name: str | None = None
        """It is set when the adapter has passed its test on every replica, and cleared by an undo."""
        self._unserved: list[Path] = []
        """The copies of this run that no client's request has read."""

    def run(self, location: Location) -> None:
        try:
            self._each(self.replicas, lambda replica: replica.inspect(location.manifest, len(self.replicas)))
            if not all(may_be_asked(replica.check) for replica in self.replicas):
                raise _FailedError
            versions, copy = self._try()
            self._switch(versions, copy)
        except _FailedError:
            self._undo()
            for replica in self.replicas:
                if not replica.has_failed:
                    replica.note(live_rules.not_deployed())
        except BaseException as error:
            self._undo()
            self._explain_if_not_undone(error)
            raise
        else:
            self._conclude()

    def outcome(self, replica: Replica, flags: list[str]) -> OnServer:
        """Return what the report says about this server."""
        url = replica.session.url
        model = replica.session.model
        if self._versioned_name is None:
            return OnServer(url, changed=replica.has_changed)
        if replica.state is NameState.ALREADY_CURRENT:
            listed = None
            if self._versioned_name in replica.before:
                listed = model(self._versioned_name)
            return OnServer(url, model(self._name), replica.before[self._name], listed)
        if replica.state is NameState.UNTOUCHED:
            return OnServer(url, self._versioned_name, None, self._versioned_name, replica.has_changed)
        rollback = self._rollback(replica, flags)
        return OnServer(url, model(self._name), str(replica.path), model(self._versioned_name), True, rollback)

    def _try(self) -> tuple[copies.Copies, Path]:
        """Test a copy on every replica, under the versioned name."""
        check = self.replicas[0].check
        versions = copies.Copies(self._place, copies.versioned_name(self._name, check), check)
        earlier_copy = versions.find()
        trained = self._reference(earlier_copy)
        if self._chats:
            timeout = self.replicas[0].session.clock.timeout
            trained = reference.thorough(check, trained, self._chats, timeout, self._trust_remote_code)
        facts_with_probe = dataclasses.replace(check.facts, probe=trained.probe)
        versions = versions._replace(check=check.with_facts(facts_with_probe))
        copy = earlier_copy or self._add_copy(versions)

        with temporary.hidden_folder(self._place) as scratch:
            self._each(
                self.replicas, lambda replica: replica.try_adapter(versions, copy, scratch, trained, self._reader)
            )
        if any(replica.has_failed for replica in self.replicas):
            raise _FailedError
        self._versioned_name = versions.versioned_name
        return versions, copy

    def _reference(self, earlier_copy: Path | None) -> Reference:
        """Take the probe from the adapter's manifest or from an earlier copy's, or else compute one."""
        first = self.replicas[0]
        recorded = reference.recorded(first.check)
        if recorded.probe:
            return recorded

        if earlier_copy:
            with contextlib.suppress(ReadError):
                manifest = read_manifest(earlier_copy)
                if manifest and manifest.base == first.check.base:
                    probe = manifest.probe
                    if probe and probe.task == first.check.task.kind:
                        return Reference(probe)

        token_ids: list[int] = []
        self._each([first], lambda replica: token_ids.extend(replica.probe_ids()))
        return reference.compute([first.check], token_ids, first.session.clock.timeout, self._trust_remote_code)[0]

    def _switch(self, versions: copies.Copies, copy: Path) -> None:
        """Give the name to the new adapter on each replica where it does not mean that adapter yet."""
        current = [replica for replica in self.replicas if replica.state is NameState.ALREADY_CURRENT]
        behind = [replica for replica in self.replicas if replica not in current]
        obstacles = [replica.why_no_switch for replica in behind if replica.why_no_switch]
        if obstacles:
            for replica in behind:
                replica.note(live_rules.unsafe_switch(self._name, versions.versioned_name, obstacles[0]))
            return

        self._each(current, Replica.confirm_unchanged)
        if not behind:
            self._remove_unserved()
            return

        if copy not in self._unserved:  # the prefix cache may know the path of an earlier copy
            copy = self._add_copy(versions)
        self._unserved.remove(copy)
        self._each(behind, lambda replica: replica.begin_switch(copy))
        self._each(behind, Replica.finish_switch)

    def _conclude(self) -> None:
        for replica in self.replicas:
            if replica.state is NameState.SWITCHED:
                # It is done, so an interrupt must not keep the caller from hearing that.
                with contextlib.suppress(NotRunError, KeyboardInterrupt, SystemExit), replica.session.step():
                    replica.conclude()

    def _add_copy(self, versions: copies.Copies) -> Path:
        try:
            self._unserved.append(versions.add())
        except (OSError, ReadError) as error:
            reason = getattr(error, "strerror", None) or error
            raise UsageError(
                f"The adapter could not be copied to {self._place} ({reason}). Try again, or pass --copy-to."
            ) from None
        return self._unserved[-1]

    def _each(self, replicas: Sequence[Replica], step: Callable[[Replica], object]) -> None:
        """Take the step on each replica. At the first failure, note it and raise `_FailedError`."""
        for replica in replicas:
            try:
                with replica.session.step():
                    step(replica)
            except StoppedError as error:
                replica.note(error.observation)
                raise _FailedError from None
            except NotRunError as error:
                replica.note(failure(error))
                raise _FailedError from None

    def _undo(self) -> None:
        """Restore every server. A failure on one does not keep the others from being restored."""
        self._versioned_name = None
        reasons: dict[Replica, str] = {}
        for step in (Replica.begin_undo, Replica.finish_undo, Replica.unload_versioned_name):
            for replica in self.replicas:
                if replica in reasons:
                    continue
                try:
                    with replica.session.step():
                        step(replica)
                except NotRunError as error:
                    reasons[replica] = error.detail

        for replica, reason in reasons.items():
            if replica.holds_name:
                replica.note(live_rules.not_restored(self._name, reason))
        self._remove_unserved()

    def _remove_unserved(self) -> None:
        """Remove this run's copies that have served no client.

        A copy that a server has loaded stays, because a request that is still waiting would read it again.
        """
        for copy in self._unserved:
            if not any(replica.may_read(copy) for replica in self.replicas):
                copies.remove(copy)

    def _explain_if_not_undone(self, error: BaseException) -> None:
        urls = [replica.session.url for replica in self.replicas if replica.holds_name]
        if urls:
            raise UsageError(
                f"The deployment was interrupted, and could not be undone on {', '.join(urls)}. Run it again to finish."
            ) from error

    def _rollback(self, replica: Replica, flags: list[str]) -> tuple[str, ...] | None:
        """Return one command for all the servers that had the same adapter before."""
        if replica.previous is None:
            return self._unload_command(replica)
        if replica.way_back is None:
            return None

        here, there = replica.way_back
        argv = ["servable-lora", "deploy", f"{self._name}={here}"]
        for other in self.replicas:
            if other.way_back == replica.way_back:
                argv += ["--to", other.session.url]
        if here != Path(there):
            argv += ["--server-path", there]
        return (*argv, *flags)

    def _unload_command(self, replica: Replica) -> tuple[str, ...] | None:
        if not replica.replaces_in_place:  # such a server would load the adapter again for the next request
            return None

        requests = []
        for other in self.replicas:
            if other.replaces_in_place and not other.previous:
                requests.append(other.session.client.unload_request(self._name))
        urls = [url for url, _ in requests]
        _, body = requests[0]
        return ("curl", "-H", "Content-Type: application/json", "-d", json.dumps(body), *urls)
