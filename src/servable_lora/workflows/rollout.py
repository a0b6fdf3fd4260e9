"""The steps by which a name is given to an adapter on several servers, on all of them or on none."""

import contextlib
import dataclasses
import datetime
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from servable_lora.artifacts.deployment_history import HistoryEntry, WayBack, write_entry
from servable_lora.artifacts.discovery import Location
from servable_lora.artifacts.evidence import Reference
from servable_lora.artifacts.manifest import read_manifest
from servable_lora.artifacts.report import OnServer, Report
from servable_lora.errors import NotRunError, ReadError, UsageError
from servable_lora.formats.chat_files import OwnChat
from servable_lora.rules import live_rules
from servable_lora.smoke import reference
from servable_lora.smoke.server_session import may_be_asked
from servable_lora.storage import temporary
from servable_lora.workflows import copies, deployment_lock
from servable_lora.workflows.on_server import failure, row
from servable_lora.workflows.reading import Reader
from servable_lora.workflows.repair_command import RepairCommands
from servable_lora.workflows.replica import NameState, Replica, StoppedError
from servable_lora.workflows.required_evidence import SERVED_OUTPUT, requiring


class FailedError(Exception):
    """The deployment has failed. The replicas' findings say why."""


@dataclasses.dataclass(frozen=True)
class RolloutOptions:
    arguments: dict[str, str]
    """The `base` and the `KEY_args` that were given, which going back needs too."""
    trust_remote_code: bool = False
    chats: tuple[OwnChat, ...] = ()
    required: tuple[str, ...] = ()
    on_step: Callable[[str], None] | None = None


class Rollout:
    """The steps of one deployment, each taken on every replica before the next."""

    def __init__(
        self, replicas: list[Replica], name: str, place: Path, reader: Reader, options: RolloutOptions
    ) -> None:
        self.replicas = replicas
        self._name = name
        self._place = place
        self._reader = reader
        self._options = options
        self._versioned_name: str | None = None
        """It is set when the adapter has passed its test on every replica, and cleared by an undo."""
        self._unserved: list[Path] = []
        """The copies of this run that no client's request has read."""

    def run(self, location: Location) -> None:
        """Take the steps, when this machine's other deployments of the name have ended."""
        urls = [replica.session.url for replica in self.replicas]
        for replica in self.replicas:
            replica.session.on_step = self._options.on_step
        try:
            with deployment_lock.in_turn(self._name, urls, self.replicas[0].session.clock.timeout):
                self._run_or_undo(location)
        except NotRunError as error:
            for replica in self.replicas:
                replica.note(failure(error))

    def _run_or_undo(self, location: Location) -> None:
        try:
            self._each(self.replicas, lambda replica: replica.inspect(location.manifest, len(self.replicas)))
            if not all(may_be_asked(replica.check) for replica in self.replicas):
                raise FailedError
            self._require([name for name in self._options.required if name != SERVED_OUTPUT])
            check = self.replicas[0].check
            versions = copies.Copies(self._place, copies.versioned_name(self._name, check), check)
            self._each(self.replicas, lambda replica: replica.prepare(versions))
            self._give_name(versions)
        except FailedError:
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

    def report(self) -> Report:
        commands = RepairCommands(self._reader, self._options.arguments.get("base"))
        rows = []
        for replica in self.replicas:
            report = row(replica.check, self._outcome(replica))
            if replica.check.evidence.smoke is None:
                (report,) = commands.add_to([report], [replica.check])
            rows.append(report)
        return Report(tuple(rows))

    def _outcome(self, replica: Replica) -> OnServer:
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
        rollback = self._rollback(replica)
        return OnServer(url, model(self._name), str(replica.path), model(self._versioned_name), True, rollback)

    def _require(self, names: Sequence[str]) -> None:
        gated = [requiring(replica.check, names) for replica in self.replicas]
        has_failed = any(check is not replica.check for check, replica in zip(gated, self.replicas, strict=True))
        for replica, check in zip(self.replicas, gated, strict=True):
            replica.check = check
        if has_failed:
            raise FailedError

    def _give_name(self, versions: copies.Copies) -> None:
        """Test a copy on every replica under the versioned name, and then switch."""
        earlier_copy = versions.find()
        trained = self._reference(earlier_copy)
        check = versions.check
        if self._options.chats:
            timeout = self.replicas[0].session.clock.timeout
            trained = reference.thorough(check, trained, self._options.chats, timeout, self._options.trust_remote_code)
        facts_with_probe = dataclasses.replace(check.facts, probe=trained.probe)
        versions = versions._replace(check=check.with_facts(facts_with_probe))
        copy = earlier_copy or self._add_copy(versions)
        copies.note_servers(copy, [replica.session.url for replica in self.replicas])

        with temporary.hidden_folder(self._place) as scratch:
            self._each(self.replicas, lambda replica: replica.get_ready(versions, copy, scratch, self._reader))
            self._each(self.replicas, lambda replica: replica.try_adapter(copy, trained))
        if any(replica.has_failed for replica in self.replicas):
            raise FailedError
        self._require(self._options.required)
        self._switch(versions, copy)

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
        if self._options.on_step:
            self._options.on_step("Running the adapter with PEFT, since no manifest records its output")
        timeout = first.session.clock.timeout
        return reference.compute([first.check], token_ids, timeout, self._options.trust_remote_code)[0]

    def _switch(self, versions: copies.Copies, copy: Path) -> None:
        """Give the name to the new adapter on each replica where it does not mean that adapter yet."""
        self._versioned_name = versions.versioned_name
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
        self._write_history(versions, copy, behind)
        self._unserved.remove(copy)
        self._each(behind, lambda replica: replica.begin_switch(copy))
        self._each(behind, Replica.finish_switch)

    def _ways_back(self, switching: Sequence[Replica]) -> dict[str, WayBack | None]:
        return {replica.session.url: replica.way_back for replica in switching}

    def _write_history(self, versions: copies.Copies, copy: Path, switching: Sequence[Replica]) -> None:
        """Write it before the switch, so that it is there even if this process is killed."""
        now = datetime.datetime.now(datetime.timezone.utc).replace(microsecond=0)
        run = copies.origin(versions.check.folder)
        urls = tuple(replica.session.url for replica in self.replicas)
        with self._copying():
            write_entry(copy, HistoryEntry(run, now, self._ways_back(switching), self._options.arguments, urls))

    def _conclude(self) -> None:
        for replica in self.replicas:
            if replica.state is NameState.SWITCHED:
                # It is done, so an interrupt must not keep the caller from hearing that.
                with contextlib.suppress(NotRunError, KeyboardInterrupt, SystemExit), replica.session.step():
                    replica.conclude()

    def _add_copy(self, versions: copies.Copies) -> Path:
        with self._copying():
            self._unserved.append(versions.add())
        return self._unserved[-1]

    @contextlib.contextmanager
    def _copying(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ReadError) as error:
            reason = getattr(error, "strerror", None) or error
            raise UsageError(
                f"The adapter could not be copied to {self._place} ({reason}). Try again, or pass --copy-to."
            ) from None

    def _each(self, replicas: Sequence[Replica], step: Callable[[Replica], object]) -> None:
        """Take the step on each replica. At the first failure, note it and raise `FailedError`."""
        for replica in replicas:
            try:
                with replica.session.step():
                    step(replica)
            except StoppedError as error:
                replica.note(error.observation)
                raise FailedError from None
            except NotRunError as error:
                replica.note(failure(error))
                raise FailedError from None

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

    def _rollback(self, replica: Replica) -> tuple[str, ...] | None:
        """Return one command for all the servers that had the same adapter before."""
        if replica.previous is None:
            return self._unload_command(replica)
        if replica.way_back is None:
            return None

        here = replica.way_back.here
        there = replica.way_back.there
        argv = ["servable-lora", "deploy", f"{self._name}={here}"]
        for other in self.replicas:
            if other.way_back == replica.way_back:
                argv += ["--to", other.session.url]
        if Path(here) != Path(there):
            argv += ["--server-path", there]
        for argument, value in self._options.arguments.items():
            argv += [f"--{argument.replace('_', '-')}", value]
        return tuple(argv)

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
