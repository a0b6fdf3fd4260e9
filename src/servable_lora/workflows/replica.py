"""One server's part in a deployment, step by step, and how each step is undone."""

import contextlib
import dataclasses
import enum
import ipaddress
import socket
from pathlib import Path
from urllib.parse import urlsplit

from servable_lora.artifacts.adapter import read_adapter
from servable_lora.artifacts.deployment_history import WayBack
from servable_lora.artifacts.evidence import Reference
from servable_lora.artifacts.folder_names import COPY_NAME, copy_of, plain_name
from servable_lora.artifacts.manifest import Manifest
from servable_lora.engines.server_client import TEMPORARY_PREFIX, Activity, Client
from servable_lora.errors import HttpError, KeyRefusedError, NotRunError, NotVisibleError, UsageError
from servable_lora.rules import Check, live_rules
from servable_lora.rules.rule import Observation
from servable_lora.smoke.server_session import ServerSession
from servable_lora.smoke.server_test import ServerTest
from servable_lora.storage.deadlines import DeadlineError, within
from servable_lora.workflows.copies import Copies
from servable_lora.workflows.on_server import check_for_server
from servable_lora.workflows.reading import Reader
from servable_lora.workflows.server_paths import ServerPaths
from servable_lora.workflows.switching import Spelling, wait_for_requests, was_idle
from servable_lora.workflows.way_back import NoWayBackError, WayBackKeeper

_LISTINGS = 12  # a load balancer that picks at random from two replicas goes unnoticed once in 4,096 times


class StoppedError(Exception):
    def __init__(self, observation: Observation) -> None:
        self.observation = observation


class NameState(enum.Enum):
    """What this deployment has done to the name that clients use."""

    UNTOUCHED = enum.auto()
    """It is as it was: nothing was sent yet, it was restored, or another deployment has taken it."""
    ALREADY_CURRENT = enum.auto()
    """It already meant this adapter before the deployment."""
    SWITCHING = enum.auto()
    """The new adapter has been sent under it, and may be in use."""
    SWITCHED = enum.auto()


class TrialState(enum.Enum):
    """What this deployment has done to the versioned name, under which the adapter is tried."""

    NOT_SENT = enum.auto()
    LOADED = enum.auto()
    """This deployment has loaded it, and must unload it in an undo."""
    RELEASED = enum.auto()
    """It was sent, so the server may read the copy. It has been unloaded since, or is another deployment's."""


class Replica:
    """One server in a deployment.

    The steps are `inspect`, `prepare`, `get_ready`, `try_adapter`, `begin_switch`, `finish_switch` and `conclude`, in
    this order. A rollback takes `try_adapter` last.

    After any of them, `begin_undo`, `finish_undo` and `unload_versioned_name` restore the server.
    """

    def __init__(
        self, session: ServerSession, check: Check, name: str, paths: ServerPaths, own_copy: str | None
    ) -> None:
        """`own_copy` is where the server has the adapter, if it turns out not to share our folders."""
        self.session = session
        self.check = check
        self.name = name
        self.paths = paths
        self.state = NameState.UNTOUCHED
        self.trial = TrialState.NOT_SENT
        self.before: dict[str, str] = {}
        """The names and paths of the server's adapters, as they were at the start."""
        self.path: Spelling | None = None
        """Where the name points while this deployment holds it."""
        self.way_back: WayBack | None = None
        self.why_no_switch: str | None = None

        self._own_copy = own_copy
        self._uses_own_copy = False
        self._versioned_name = ""
        self._copy_there = ""
        """Where the server sees the copy that is tried under the versioned name."""
        self._no_way_back: Observation | None = None
        self._is_overwritten = False
        """Whether the new adapter was saved into the folder from which the name is served."""
        self._unload_attempts = 1
        self._activity: list[Activity | None] = []
        """The metrics at the start, just before the switch, and after each load that has replaced an adapter."""
        self._test: ServerTest

    @property
    def _client(self) -> Client:
        return self.session.client

    @property
    def replaces_in_place(self) -> bool:
        """Whether the engine replaces an adapter in place.

        Then old and new weights can mix, and a switch takes the two loads that `switching.py` describes.
        """
        return self.session.engine.under_load.replaces_in_place

    @property
    def previous(self) -> Spelling | None:
        """Where the name pointed before this deployment, if the server had it."""
        if self.name not in self.before:
            return None
        return Spelling.of(self.before[self.name])

    @property
    def holds_name(self) -> bool:
        return self.state in (NameState.SWITCHING, NameState.SWITCHED)

    @property
    def has_changed(self) -> bool:
        if self.holds_name or self.trial is TrialState.LOADED:
            return True
        return self._is_overwritten and self.trial is TrialState.RELEASED

    @property
    def has_failed(self) -> bool:
        return self.check.judgement.verdict != "servable"

    def note(self, observation: Observation) -> None:
        self.check = self.check.noting(observation)

    def may_read(self, copy: Path) -> bool:
        if self.trial is not TrialState.NOT_SENT:
            return True
        return any(Spelling.of(path).folder == self.paths.on_server(copy) for path in self.before.values())

    def inspect(self, manifest: Manifest | None, urls: int) -> None:
        """Connect, and check the adapter for this server. It changes nothing."""
        self.session.connect()
        if self.name == self.session.base_name:
            raise UsageError(f"{self.name} is the name of the server's base model. Name the adapter: NAME=PATH.")
        self.check = check_for_server(self.session, self.check.facts, manifest)
        self.before = self._client.adapters()
        activity = self._client.activity()
        self._activity = [activity]

        sign = _sign_of_several_replicas(self.session, activity, urls)
        if sign:
            raise StoppedError(live_rules.several_replicas(sign))
        self.why_no_switch = self._obstacle_to_a_switch(activity)

    def probe_ids(self) -> list[int]:
        return ServerTest(self._client, None).probe_ids()

    def prepare(self, copies: Copies) -> None:
        """Find out whether the name has this adapter already, and if not, whether the server lets us load it."""
        self._versioned_name = copies.versioned_name
        previous = self.previous
        known = Spelling.of(self.before.get(self._versioned_name, "")).folder
        self._uses_own_copy = known == self._own_copy
        is_same_adapter = previous is not None and (copies.includes(previous.folder) or previous.folder == known)
        if is_same_adapter and previous and not previous.is_passing:
            self.state = NameState.ALREADY_CURRENT
        else:
            self._client.check_loading()

    def get_ready(self, copies: Copies, copy: Path, scratch: Path, reader: Reader) -> None:
        """Do what must come before any load."""
        previous = self.previous
        self._refuse_missing_folders()
        if previous and self.state is not NameState.ALREADY_CURRENT:
            self._keep_way_back(previous.folder, copies, reader)

        self._test = ServerTest(
            self._client, scratch, loaded_as=lambda: self._load(copy), server_path=self.paths.on_server
        )
        self._copy_there = self.paths.on_server(copy)

    def try_adapter(self, copy: Path, reference: Reference) -> None:
        """Test the adapter under its versioned name, which no client knows yet, or under its name if it has that."""
        self.session.announce("Comparing it with the trained model")
        tested = self.session.examine(self._test, self.check.in_folder(copy), reference)
        self.check = self.check.with_evidence(tested.evidence)
        if self._uses_own_copy and self._own_copy:
            if self.check.evidence_level == "parity":
                self.note(live_rules.server_copy(self._own_copy))
            else:
                self.note(live_rules.uncompared_copy(self._own_copy))

    def confirm_unchanged(self) -> None:
        if self._client.adapters().get(self.name) != self.before.get(self.name):
            raise self.overtaken()

    def begin_switch(self, copy: Path) -> None:
        """Load the adapter under the name. `copy` is a folder that no request has been served from under this name."""
        self.session.announce(f"Switching {self.name}")
        path = self._new_path(copy)
        if self.previous:
            self._activity.append(self._client.activity())
        else:
            self._activity.append(None)
        start_times = {activity.started for activity in self._activity if activity}
        if len(start_times) > 1:
            raise StoppedError(live_rules.several_replicas("its metrics come from more than one process"))
        self.confirm_unchanged()

        self.path = path
        self.state = NameState.SWITCHING
        takes_two_loads = self.previous is not None and self.replaces_in_place
        first_path = path.passing if takes_two_loads else path
        try:
            self._send(self.name, str(first_path), replace=self.previous is not None)
        except (HttpError, NotVisibleError) as error:
            was_refused = isinstance(error, NotVisibleError) or error.from_api
            if was_refused and (takes_two_loads or not self.previous):  # it has kept what it had
                self._release_name()
            raise
        if takes_two_loads:
            self._mark_requests()

    def finish_switch(self) -> None:
        if self.previous and self.replaces_in_place:
            if not self._send_when_drained(str(self.path)):
                raise self.overtaken()
        elif self._is_overtaken():
            raise self.overtaken()

        is_listed = self._client.adapters().get(self.name) == str(self.path)
        was_tested = self.check.evidence.smoke is not None
        if not is_listed or (was_tested and not self._test.answers_alike(self.check, self.name)):
            raise StoppedError(live_rules.not_switched(self.name))
        self.state = NameState.SWITCHED

    def conclude(self) -> None:
        """Unload older versioned names. The one that has just been replaced stays, for the clients that ask for it."""
        if self.previous:
            self._warn_if_slow(self._versioned_name)
        if self._no_way_back:
            self.note(self._no_way_back)
        if self._is_overtaken():  # the versioned names are now the later deployment's concern
            return
        if self._versioned_name not in self._client.adapters():  # another deployment had loaded it, and was undone
            self._send(self._versioned_name, self._copy_there)

        kept = ""
        if self.way_back:
            kept = Path(self.way_back.there).name
        for name in self._other_versions():
            if not kept.startswith(plain_name(name)):
                self._client.unload(name)

    def begin_undo(self) -> None:
        """Give the name back to the previous adapter, or unload it if there was none.

        An undo touches only what this run has made and still holds.
        """
        if not self.holds_name:
            return
        previous = self.previous
        if self._is_overtaken():
            self._release_name()
        elif previous:
            path = previous.passing if self.replaces_in_place else previous
            self._send(self.name, str(path), replace=True)
        else:
            was_loaded = self._client.unload(self.name)
            if was_loaded and not self.replaces_in_place:
                self.note(live_rules.name_not_retired(self.session.model(self.name)))

    def finish_undo(self) -> None:
        """Load the previous adapter under its final path, if the engine needs a second load.

        Requests that ran during the switch may have left the new weights in the cache of the old path. So that path is
        used again only if the server was idle.
        """
        if not self.holds_name:
            return
        previous = self.previous
        if previous and self.replaces_in_place:
            self._mark_requests()
            around_the_switch = self._activity[1:3]
            if was_idle(*around_the_switch):
                path = previous
            else:
                path = previous.unused
            if self._send_when_drained(str(path)):
                self._warn_if_slow(None)
        self._release_name()

    def unload_versioned_name(self) -> None:
        if self.trial is not TrialState.LOADED:
            return
        if not self._is_adopted():
            for _ in range(self._unload_attempts):
                if self._client.unload(self._versioned_name):
                    break
        self.trial = TrialState.RELEASED

    def _obstacle_to_a_switch(self, activity: Activity | None) -> str | None:
        """Return why a name that has been in use cannot be given to another adapter, if it cannot."""
        engine = self.session.engine
        if self.previous and engine.under_load.fails_requests_in_a_switch:
            return f"{engine} cannot replace an adapter without failing requests"

        is_in_metrics = activity is not None and any(self.name in names for names in activity.batches)
        was_used = self.previous is not None or is_in_metrics
        has_prefix_cache = activity is None or activity.prefix_cache
        if was_used and has_prefix_cache and engine.under_load.caches_by_name_alone:
            return f"the prefix cache of {engine} would go on answering with the old weights"
        return None

    def _refuse_missing_folders(self) -> None:
        """Stop if the server may have to read an adapter's folder that has gone.

        Only the server can tell whether a path that is gone here is gone there too.
        """
        for name, path in self.before.items():
            is_read_again = self.replaces_in_place or name == self.name  # at any time, or by an undo
            if is_read_again and self.paths.may_have_gone(path) and not name.startswith(TEMPORARY_PREFIX):
                try:
                    with self._client.adapter(path, fused_experts=False):
                        pass
                except NotVisibleError:
                    raise StoppedError(live_rules.missing_folder(name, path)) from None

    def _keep_way_back(self, folder: str, copies: Copies, reader: Reader) -> None:
        if copies.includes(folder):  # from an earlier, unfinished run
            earlier_folders = list(self._other_versions().values())
            folder = earlier_folders[-1] if earlier_folders else ""
        if not folder or "\0" in folder:
            return
        if self.paths.from_server(folder).resolve() == self.check.folder.resolve():
            self._is_overwritten = True
            self.note(live_rules.overwritten_folder(self.name, folder))
            return

        self.session.announce(f"Keeping the {self.name} that is live")
        keeper = WayBackKeeper(self.session, self.paths, reader, copies.place)
        try:
            self.way_back = keeper.keep(self.name, folder)
        except NoWayBackError as error:
            self._no_way_back = live_rules.no_way_back(self.name, folder, str(error))

    def _other_versions(self) -> dict[str, str]:
        """Return the versioned names of earlier deployments, with their folders."""
        versions = {}
        for name, path in self.before.items():
            if name == self._versioned_name or name.rpartition("-")[0] != self.name:
                continue
            is_named_alike = Path(path).name.startswith(plain_name(name))
            if is_named_alike and copy_of(self.paths.from_server(path)) == plain_name(self.name):
                versions[name] = path
        return versions

    def _load(self, copy: Path) -> str:
        """Return a name under which the server has the adapter. It is loaded at the first call."""
        if self.state in (NameState.ALREADY_CURRENT, NameState.SWITCHED):
            return self.name
        there = self.paths.on_server(copy)
        if self.trial is TrialState.LOADED or self._versioned_name in self._client.adapters():  # from an earlier run
            return self._versioned_name

        self.trial = TrialState.LOADED
        try:
            self._send(self._versioned_name, there)
        except NotVisibleError:
            self._load_own_copy(there)
        except KeyRefusedError:  # so there is nothing to undo, and an unload would be refused too
            self.trial = TrialState.NOT_SENT
            raise
        except HttpError as error:
            if not (error.from_api and self._versioned_name in self._client.adapters()):
                raise
            self.trial = TrialState.RELEASED  # another deployment has just loaded the same adapter

        is_always_listed = all(self._versioned_name in self._client.adapters() for _ in range(_LISTINGS))
        if not is_always_listed:
            self._unload_attempts = 4 * _LISTINGS
            raise StoppedError(live_rules.several_replicas("only some of its answers list the adapter after the load"))
        return self._versioned_name

    def _load_own_copy(self, unseen: str) -> None:
        if self._own_copy:
            with contextlib.suppress(NotVisibleError):
                self._send(self._versioned_name, self._own_copy)
                self._uses_own_copy = True
                self._copy_there = self._own_copy
                return
            unseen += f" or {self._own_copy}"
        raise NotRunError(
            f"The server cannot see {unseen}.",
            "Pass a folder that the server shares with --copy-to. If it has another path there, add --server-path.",
        )

    def _new_path(self, copy: Path) -> Spelling:
        """Return a path for the adapter that the server's prefix cache has not seen under this name."""
        if not (self._uses_own_copy and self._own_copy):
            return Spelling(self.paths.on_server(copy))

        # The server has one folder for all our copies, so each gets a spelling of its own.
        number = 1
        match = COPY_NAME.fullmatch(copy.name)
        if match and match[2]:
            number = int(match[2])
        path = Spelling(self._own_copy, 2 * (number - 1))
        if self.previous and self.previous.folder == path.folder:
            return max(path, self.previous.unused)
        return path

    def _release_name(self) -> None:
        self.state = NameState.UNTOUCHED
        self.path = None

    def overtaken(self) -> NotRunError:
        return NotRunError(f"Something else has just changed {self.name}.", "Name each server once, and try again.")

    def _is_overtaken(self) -> bool:
        """Whether the name now has an adapter that is neither the one of this run nor the one from before."""
        listed = self._client.adapters().get(self.name)
        own = [spelling.folder for spelling in (self.path, self.previous) if spelling]
        return listed is not None and Spelling.of(listed).folder not in own

    def _is_adopted(self) -> bool:
        """Whether another deployment has given the name to this same adapter, and needs its versioned name."""
        with contextlib.suppress(NotRunError, HttpError):  # a server that is out of time may still take the unload
            listed = self._client.adapters().get(self.name, "")
            return self._is_overtaken() and Path(listed).name.startswith(plain_name(self._versioned_name))
        return False

    def _send(self, name: str, path: str, *, replace: bool = False) -> None:
        check = self.check
        folder = Spelling.of(path).folder
        if check.base and check.base.experts and self.previous and folder == self.previous.folder:
            old = read_adapter(self.paths.from_server(folder))  # its experts may be in the other layout
            if old.config and old.tensors:
                check = check.with_facts(dataclasses.replace(check.facts, adapter=old))
        self._client.load(name, path, fused_experts=check.layers.has_fused_experts, replace=replace)

    def _send_when_drained(self, path: str) -> bool:
        """Wait for the earlier requests, and load the path. Return False if another deployment has taken the name."""
        doubt = wait_for_requests(self._client, self.name, self._activity[-1], self.session.clock.timeout / 2)
        if doubt:
            self.note(live_rules.earlier_requests(doubt))
        if self._is_overtaken():
            return False
        self._send(self.name, path, replace=True)
        return True

    def _mark_requests(self) -> None:
        """Record the server's metrics at a moment when it has begun all earlier requests for the name."""
        self._test.queue_behind(self.check, self.name)
        self._activity.append(self._client.activity())

    def _warn_if_slow(self, faster_name: str | None) -> None:
        engine = self.session.engine
        if engine.under_load.slow_after_switch:
            self.note(live_rules.slow_after_switch(engine, self.name, faster_name))


def _sign_of_several_replicas(session: ServerSession, activity: Activity | None, urls: int) -> str | None:
    """Return what shows that the URL stands for more processes than a deployment would reach, if anything does."""
    behaviour = session.engine.under_load
    if behaviour.separate_adapter_lists:
        return behaviour.separate_adapter_lists
    if behaviour.replicas > urls:
        return f"--data-parallel-size is {behaviour.replicas}, which is more than the URLs"

    host = urlsplit(session.url).hostname
    addresses = _addresses_of(host)
    if len(addresses) > 1:
        return f"{host} has {len(addresses)} addresses"
    if activity and activity.engines > 1:
        return f"its metrics show {activity.engines} data-parallel ranks"
    return None


def _addresses_of(host: str | None) -> set[str | int]:
    """Return the host's IPv4 addresses, apart from loopback. The set is empty if the lookup fails."""
    with contextlib.suppress(OSError, ValueError, DeadlineError):
        records = within(10, lambda: socket.getaddrinfo(host, None, socket.AF_INET))
        addresses = {socket_address[0] for *_, socket_address in records}
        return {address for address in addresses if not ipaddress.ip_address(address).is_loopback}
    return set()
