"""`deploy`: give an adapter a name on running servers, on all of them or on none."""

import contextlib
import json
import os
import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from servable_lora.artifacts.discovery import Location, locate_last
from servable_lora.artifacts.evidence import Probe
from servable_lora.artifacts.folder_names import name_by_run
from servable_lora.artifacts.manifest import read_manifest
from servable_lora.artifacts.report import OnServer, Report
from servable_lora.engines.choice import TargetOptions
from servable_lora.errors import NotRunError, ReadError, UsageError
from servable_lora.rules import live_rules
from servable_lora.rules.judging import judge
from servable_lora.smoke import reference
from servable_lora.smoke.settings import check_timeout
from servable_lora.storage import temporary
from servable_lora.storage.object_storage import is_url
from servable_lora.storage.paths import StrPath, expanded
from servable_lora.workflows import copies, deployment_lock
from servable_lora.workflows.live_server import LiveServer, check_url, failure, may_be_asked, row
from servable_lora.workflows.reading import NamedProgress, Reader
from servable_lora.workflows.repair_command import RepairCommands
from servable_lora.workflows.replica import Replica, StoppedError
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

    Returns:
        A row for each server. The verdict is `servable` only if `name` now means this adapter on all of them.

    Raises:
        UsageError: An argument is wrong, or the copy cannot be written.
    """
    options = TargetOptions.of(None, vllm_args, None, sglang_args)
    urls = check_destination(to, name=name, server_path=server_path, copy_to=copy_to, timeout=timeout)
    if not os.fspath(path):
        raise UsageError("The path is empty. Pass an adapter's folder or the output folder of a training run.")
    reader, location = Reader(base, options, progress), locate_last(path, or_checkpoint=True)
    (check,) = reader.read_found(path, [location])
    if check.is_merged:
        raise UsageError(f"{path} is a merged model, which cannot be loaded into a running server. Use `vllm serve`.")
    folder = check.folder.resolve()
    name = name or name_by_run(folder)
    place = expanded(copy_to).resolve() if copy_to else copies.usual_place(folder, inside_run=bool(server_path))
    paths = ServerPaths.of(place if copy_to else path, server_path, place if copy_to else location.home)
    own_copy = paths.on_server(folder) if server_path and not copy_to else None
    replicas = [Replica(LiveServer(url, options, timeout), check, name, paths, own_copy) for url in urls]
    deployment = _Deployment(replicas, name, place, reader, trust_remote_code)
    try:
        with deployment_lock.in_turn(name, urls, timeout):
            deployment.run(location)
    except NotRunError as error:
        for replica in replicas:
            replica.check = replica.check.noting(failure(error))

    again = {"--base": base, **{f"--{each.key}-args": shlex.join(each.engine().args or ()) for each in options.asked}}
    flags = [word for flag, value in again.items() if value for word in (flag, str(value))]
    commands = RepairCommands(reader, base)
    rows = ((row(each.check, deployment.outcome(each, flags)), each.check) for each in replicas)
    return Report(tuple(commands.add_to([report], check)[0] if not check.smoke else report for report, check in rows))


def check_destination(
    to: Sequence[str] | str, *, name: str | None, server_path: StrPath | None, copy_to: StrPath | None, timeout: float
) -> list[str]:
    """Gives the URLs."""
    if not (urls := [str(url) for url in (to if isinstance(to, list | tuple) else [to])]):
        raise UsageError("Name at least one server to deploy to.")
    for url in urls:
        check_url(url)
    if name is not None and not (isinstance(name, str) and re.fullmatch(r"\w[\w.:@/+-]{0,63}", name)):
        raise UsageError(f"{name!r} cannot be an adapter's name. Use up to 64 letters, digits and ._-/:@+ characters.")
    if server_path is not None and not str(server_path).startswith("/"):
        raise UsageError(f"The server's path is {server_path!r}. It must be absolute, such as /adapters/pirate.")
    if not isinstance(copy_to, str | os.PathLike | None) or is_url(copy_to):
        raise UsageError(f"The copy cannot go to {copy_to!r}. Servers load adapters only from folders.")
    check_timeout(timeout)
    return list(dict.fromkeys(url.rstrip("/").removesuffix("/v1") for url in urls))


class _FailedError(Exception):
    """The replicas' findings say why."""


class _Deployment:
    def __init__(
        self, replicas: list[Replica], name: str, place: Path, reader: Reader, trust_remote_code: bool
    ) -> None:
        self._reader = reader
        self._replicas, self._name, self._place, self._trusts = replicas, name, place, trust_remote_code
        self._versioned_name: str | None = None
        self._unserved: list[Path] = []
        """The copies of this run that no client's request has read."""

    def run(self, location: Location) -> None:
        try:
            self._each(lambda replica: replica.inspect(location.manifest, len(self._replicas)))
            if not all(may_be_asked(replica.check) for replica in self._replicas):
                raise _FailedError
            self._switch(*self._try())
        except BaseException as error:
            self._undo()
            if not isinstance(error, _FailedError):
                self._explain_if_not_undone(error)
                raise
            for replica in (each for each in self._replicas if each not in self._failed()):
                replica.check = replica.check.noting(live_rules.not_deployed())
        else:
            for replica in (each for each in self._replicas if each.path):
                # It is done, so an interrupt must not keep the caller from hearing that.
                with contextlib.suppress(NotRunError, KeyboardInterrupt, SystemExit), replica.server.step():
                    replica.conclude()

    def _try(self) -> tuple[copies.Copies, Path]:
        check = self._replicas[0].check
        versions = copies.Copies(self._place, copies.versioned_name(self._name, check), check)
        found = versions.find()
        trained = self._reference(found)
        versions = versions._replace(check=check.updated(probe=trained if isinstance(trained, Probe) else None))
        copy = found or self._add_copy(versions)
        with temporary.hidden_folder(self._place) as scratch:
            self._each(lambda replica: replica.try_adapter(versions, copy, scratch, trained, self._reader))
        if self._failed():
            raise _FailedError
        self._versioned_name = versions.versioned_name
        return versions, copy

    def _reference(self, copy: Path | None) -> Probe | str:
        first, probes = self._replicas[0], [self._replicas[0].check.probe]
        with contextlib.suppress(ReadError):
            if (manifest := copy and read_manifest(copy)) and manifest.base == first.check.base:
                probes.append(manifest.probe)
        if probe := next((each for each in probes if each and each.task == first.check.task.kind), None):
            return probe
        ids: list[int] = []
        self._each(lambda replica: ids.extend(replica.probe_ids()), [first])
        return reference.compute([first.check], ids, first.server.timeout, self._trusts)[0]

    def _switch(self, versions: copies.Copies, copy: Path) -> None:
        behind = [replica for replica in self._replicas if not replica.is_current]
        if reason := next((replica.why_no_switch for replica in behind if replica.why_no_switch), None):
            for replica in behind:
                replica.check = replica.check.noting(
                    live_rules.unsafe_switch(self._name, versions.versioned_name, reason)
                )
            return
        for replica in self._replicas:
            if replica.is_current:
                self._each(Replica.confirm_unchanged, [replica])
        if not behind:
            self._remove_unserved()
            return
        # The prefix cache may know the path of an earlier copy.
        fresh = copy if copy in self._unserved else self._add_copy(versions)
        self._unserved.remove(fresh)
        self._each(lambda replica: replica.begin_switch(fresh), behind)
        self._each(Replica.finish_switch, behind)

    def _add_copy(self, versions: copies.Copies) -> Path:
        try:
            self._unserved.append(versions.add())
        except (OSError, ReadError) as error:
            reason = getattr(error, "strerror", None) or error
            raise UsageError(
                f"The adapter could not be copied to {self._place} ({reason}). Try again, or pass --copy-to."
            ) from None
        return self._unserved[-1]

    def _each(self, step: Callable[[Replica], object], replicas: Sequence[Replica] = ()) -> None:
        for replica in replicas or self._replicas:
            try:
                with replica.server.step():
                    step(replica)
            except (NotRunError, StoppedError) as error:
                replica.check = replica.check.noting(
                    error.observation if isinstance(error, StoppedError) else failure(error)
                )
                raise _FailedError from None

    def _failed(self) -> list[Replica]:
        return [replica for replica in self._replicas if any(each.decides for each in judge(replica.check))]

    def _undo(self) -> None:
        """A failure on one server does not keep the others from being restored."""
        self._versioned_name, reasons = None, dict[Replica, str]()
        for step in (Replica.begin_undo, Replica.finish_undo, Replica.unload_versioned_name):
            for replica in (each for each in self._replicas if each not in reasons):
                try:
                    with replica.server.step():
                        step(replica)
                except NotRunError as error:
                    reasons[replica] = error.detail
        for replica in (each for each in reasons if each.path):
            replica.check = replica.check.noting(live_rules.not_restored(self._name, reasons[replica]))
        self._remove_unserved()

    def _remove_unserved(self) -> None:
        """One that a server has loaded stays: a request that is still waiting would read it again."""
        for copy in self._unserved:
            if not any(replica.may_read(copy) for replica in self._replicas):
                copies.remove(copy)

    def _explain_if_not_undone(self, error: BaseException) -> None:
        if urls := [replica.server.url for replica in self._replicas if replica.path]:
            raise UsageError(
                f"The deployment was interrupted, and could not be undone on {', '.join(urls)}. Run it again to finish."
            ) from error

    def outcome(self, replica: Replica, flags: list[str]) -> OnServer:
        url, is_changed, model = replica.server.url, replica.has_changed, replica.server.model
        if self._versioned_name is None:
            return OnServer(url, changed=is_changed)
        if replica.is_current:
            listed = model(self._versioned_name) if self._versioned_name in replica.before else None
            return OnServer(url, model(self._name), replica.before[self._name], listed)
        if replica.path is None:
            return OnServer(url, self._versioned_name, None, self._versioned_name, is_changed)
        rollback = self._rollback(replica, flags)
        return OnServer(url, model(self._name), str(replica.path), model(self._versioned_name), True, rollback)

    def _rollback(self, replica: Replica, flags: list[str]) -> tuple[str, ...] | None:
        """One command for all the servers that had the same adapter before."""
        if replica.previous is None:
            if not replica.replaces_in_place:  # such a server would load the adapter again for the next request
                return None
            first_times = (each for each in self._replicas if each.replaces_in_place and not each.previous)
            requests = [each.server.client.unload_request(self._name) for each in first_times]
            body = json.dumps(requests[0][1])
            return ("curl", "-H", "Content-Type: application/json", "-d", body, *(url for url, _ in requests))
        if replica.way_back is None:
            return None
        here, there = replica.way_back
        urls = (each.server.url for each in self._replicas if each.way_back == replica.way_back)
        servers = (word for url in urls for word in ("--to", url))
        mount = [] if here == Path(there) else ["--server-path", there]
        return ("servable-lora", "deploy", f"{self._name}={here}", *servers, *mount, *flags)
