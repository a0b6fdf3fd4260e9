"""One server's part in a deployment, step by step, and how each step is undone."""

import contextlib
import ipaddress
import socket
from pathlib import Path
from urllib.parse import urlsplit

from servable_lora.artifacts.adapter import read_adapter
from servable_lora.artifacts.evidence import Probe
from servable_lora.artifacts.folder_names import COPY_NAME, copy_of, plain_name
from servable_lora.artifacts.manifest import Manifest
from servable_lora.engines.protocol import TEMPORARY_PREFIX, Activity, Check, Server
from servable_lora.errors import HttpError, KeyRefusedError, NotRunError, NotVisibleError, UsageError
from servable_lora.rules import live_rules
from servable_lora.rules.conventions import conventions
from servable_lora.rules.rule import Observation
from servable_lora.rules.smoke_rules import evidence_of
from servable_lora.smoke.server_test import ServerTest
from servable_lora.storage.deadlines import DeadlineError, within
from servable_lora.workflows.copies import Copies
from servable_lora.workflows.live_server import LiveServer
from servable_lora.workflows.reading import Reader
from servable_lora.workflows.server_paths import ServerPaths
from servable_lora.workflows.switching import Spelling, wait_for_requests, was_idle
from servable_lora.workflows.way_back import NoWayBackError, WayBack, WayBackKeeper

_LISTINGS = 12  # a load balancer that picks at random from two replicas goes unnoticed once in 4,096 times


class StoppedError(Exception):
    def __init__(self, observation: Observation) -> None:
        self.observation = observation


class Replica:
    def __init__(self, server: LiveServer, check: Check, name: str, paths: ServerPaths, own_copy: str | None) -> None:
        """`own_copy` is where the server has the adapter, if it turns out not to share our folders."""
        self.server, self.check, self.name, self.paths = server, check, name, paths
        self._own_copy = own_copy
        self.before: dict[str, str] = {}
        """Its adapters, as they were at the start."""
        self.path: Spelling | None = None
        """What `name` has been given, or is being given."""
        self.is_current = False
        """Whether `name` already meant this adapter."""
        self.way_back: WayBack | None = None
        self._no_way_back: Observation | None = None
        self.why_no_switch: str | None = None
        self._copy_there = ""
        """Where the server sees the copy that is tried under the versioned name."""
        self._versioned_name, self._uses_own_copy, self._is_balanced = "", False, False
        self._has_loaded = self._was_sent = self._is_overwritten = False
        self._activity: list[Activity | None] = []
        """As it was at the start, just before the switch, and after each load that has replaced an adapter."""
        self._test: ServerTest

    @property
    def _client(self) -> Server:
        return self.server.client

    @property
    def replaces_in_place(self) -> bool:
        """Then old and new weights can mix, and a switch takes the two loads that `switching.py` describes."""
        return conventions(self.server.engine).replaces_in_place

    @property
    def previous(self) -> Spelling | None:
        return Spelling.of(self.before[self.name]) if self.name in self.before else None

    @property
    def has_changed(self) -> bool:
        return bool(self.path or self._has_loaded or (self._is_overwritten and self._was_sent))

    def may_read(self, copy: Path) -> bool:
        return self._was_sent or any(Spelling.of(p).folder == self.paths.on_server(copy) for p in self.before.values())

    def inspect(self, manifest: Manifest | None, urls: int) -> None:
        """It changes nothing."""
        self.server.connect()
        if self.name == self.server.base_name:
            raise UsageError(f"{self.name} is the name of the server's base model. Name the adapter: NAME=PATH.")
        self.check, self.before = self.server.check(self.check, manifest), self._client.adapters()
        self._activity = [activity := self._client.activity()]
        if evidence := self.server.engine.hidden_replicas(urls) or _several_addresses(self.server.url):
            raise StoppedError(live_rules.several_replicas(evidence))
        if activity and activity.engines > 1:
            raise StoppedError(live_rules.several_replicas(f"its metrics show {activity.engines} data-parallel ranks"))
        if self.previous or (activity and any(self.name in names for names in activity.batches)):
            prefix_cache, is_loaded = not activity or activity.prefix_cache, self.previous is not None
            self.why_no_switch = self.server.engine.why_no_switch(prefix_cache=prefix_cache, is_loaded=is_loaded)

    def probe_ids(self) -> list[int]:
        return ServerTest(self._client, None).probe_ids()

    def try_adapter(self, copies: Copies, copy: Path, scratch: Path, reference: Probe | str, reader: Reader) -> None:
        """Under its versioned name, which no client knows yet."""
        self._versioned_name, previous = copies.versioned_name, self.previous
        known = Spelling.of(self.before.get(self._versioned_name, "")).folder
        self._uses_own_copy = known == self._own_copy
        if previous and not previous.is_passing:
            self.is_current = copies.includes(previous.folder) or previous.folder == known
        self._refuse_missing_folders()
        if previous and not self.is_current:
            self._keep_way_back(previous.folder, copies, reader)
        self._test = ServerTest(
            self._client, scratch, loaded_as=lambda: self._load(copy), server_path=self.paths.on_server
        )
        folder = self.check.folder
        self.check = self.server.test(self._test, self.check.updated(folder=copy), reference).updated(folder=folder)
        if self._uses_own_copy and self._own_copy:
            seen = live_rules.server_copy if evidence_of(self.check) == "parity" else live_rules.uncompared_copy
            self.check = self.check.noting(seen(self._own_copy))

    def _keep_way_back(self, folder: str, copies: Copies, reader: Reader) -> None:
        if copies.includes(folder):  # from an earlier, unfinished run
            folder = next(reversed(self._other_versions().values()), "")
        if not folder or "\0" in folder:
            return
        if self.paths.from_server(folder).resolve() == self.check.folder.resolve():
            self._is_overwritten = True
            self.check = self.check.noting(live_rules.overwritten_folder(self.name, folder))
            return
        try:
            self.way_back = WayBackKeeper(self.server, self.paths, reader, copies.place).keep(self.name, folder)
        except NoWayBackError as error:
            self._no_way_back = live_rules.no_way_back(self.name, folder, str(error))

    def _other_versions(self) -> dict[str, str]:
        """The versioned names of earlier deployments, with their folders."""
        return {
            name: path
            for name, path in self.before.items()
            if name != self._versioned_name
            and name.rpartition("-")[0] == self.name
            and Path(path).name.startswith(plain_name(name))
            and copy_of(self.paths.from_server(path)) == plain_name(self.name)
        }

    def _load(self, copy: Path) -> str:
        if self.is_current:
            return self.name
        self._copy_there = self._copy_there or self.paths.on_server(copy)
        if self._has_loaded or self._versioned_name in self._client.adapters():  # from an earlier, unfinished run
            return self._versioned_name
        self._has_loaded = self._was_sent = True
        try:
            self._send(self._versioned_name, self.paths.on_server(copy))
        except NotVisibleError:
            self._load_own_copy(self.paths.on_server(copy))
        except KeyRefusedError:  # so there is nothing to undo, and an unload would be refused too
            self._has_loaded = self._was_sent = False
            raise
        except HttpError as error:
            if not (error.from_api and self._versioned_name in self._client.adapters()):
                raise
            self._has_loaded = False  # another deployment has just loaded the same adapter
        if not all(self._versioned_name in self._client.adapters() for _ in range(_LISTINGS)):
            self._is_balanced = True
            raise StoppedError(live_rules.several_replicas("only some of its answers list the adapter after the load"))
        return self._versioned_name

    def _load_own_copy(self, unseen: str) -> None:
        with contextlib.suppress(NotVisibleError):
            if self._own_copy:
                self._send(self._versioned_name, self._own_copy)
                self._uses_own_copy, self._copy_there = True, self._own_copy
                return
        raise NotRunError(
            f"The server cannot see {' or '.join(filter(None, [unseen, self._own_copy]))}.",
            "Pass a folder that the server shares with --copy-to. If it has another path there, add --server-path.",
        )

    def _refuse_missing_folders(self) -> None:
        """Only the server can tell whether a path that is gone here is gone there too."""
        for name, path in self.before.items():
            is_read_again = self.replaces_in_place or name == self.name  # by vLLM at any time, and by an undo
            if is_read_again and self.paths.may_have_gone(path) and not name.startswith(TEMPORARY_PREFIX):
                try:
                    with self._client.adapter(path, fused_experts=False):
                        pass
                except NotVisibleError:
                    raise StoppedError(live_rules.missing_folder(name, path)) from None

    def confirm_unchanged(self) -> None:
        if self._client.adapters().get(self.name) != self.before.get(self.name):
            raise self._overtaken()

    def _overtaken(self) -> NotRunError:
        return NotRunError(f"Something else has just changed {self.name}.", "Name each server once, and try again.")

    def _is_overtaken(self) -> bool:
        """Whether the name now has an adapter that is neither the one of this run nor the one from before."""
        listed = self._client.adapters().get(self.name)
        own = [spelling.folder for spelling in (self.path, self.previous) if spelling]
        return listed is not None and Spelling.of(listed).folder not in own

    def begin_switch(self, copy: Path) -> None:
        """`copy` is a folder that no request has been served from under this name."""
        path = Spelling(self.paths.on_server(copy))
        if self._uses_own_copy and self._own_copy:
            number = COPY_NAME.fullmatch(copy.name)
            path = Spelling(self._own_copy, 2 * int((number and number[2]) or 1) - 2)
            if self.previous and self.previous.folder == path.folder:
                path = max(path, self.previous.unused)
        self._activity.append(self._client.activity() if self.previous else None)
        if len({each.started for each in self._activity if each}) > 1:
            raise StoppedError(live_rules.several_replicas("its metrics come from more than one process"))
        self.confirm_unchanged()
        self.path = path
        is_twice = bool(self.previous) and self.replaces_in_place
        try:
            self._send(self.name, str(path.passing if is_twice else path), replace=bool(self.previous))
        except (HttpError, NotVisibleError) as error:
            if getattr(error, "from_api", True) and (is_twice or not self.previous):  # it has kept what it had
                self.path = None
            raise
        if is_twice:
            self._mark_requests()

    def finish_switch(self) -> None:
        if self.previous and self.replaces_in_place:
            if not self._send_when_drained(str(self.path)):
                raise self._overtaken()
        elif self._is_overtaken():
            raise self._overtaken()
        is_listed = self._client.adapters().get(self.name) == str(self.path)
        if not (is_listed and self._test.answers_alike(self.check, self.name)):
            raise StoppedError(live_rules.not_switched(self.name))

    def conclude(self) -> None:
        """Unload older versioned names. The one that has just been replaced stays, for the clients that ask for it."""
        if self.previous:
            self._warn_if_slow(self._versioned_name)
        if self._no_way_back:
            self.check = self.check.noting(self._no_way_back)
        if self._is_overtaken():  # the versioned names are now the later deployment's concern
            return
        listed, kept = self._client.adapters(), Path(self.way_back.there).name if self.way_back else ""
        if self._versioned_name not in listed:  # another deployment of this adapter had loaded it, and was undone
            self._send(self._versioned_name, self._copy_there)
        for name in self._other_versions():
            if not kept.startswith(plain_name(name)):
                self._client.unload(name)

    def begin_undo(self) -> None:
        """An undo touches only what this run has made and still holds."""
        if self.path and self._is_overtaken():
            self.path = None
        elif self.path and self.previous:
            self._send(self.name, str(self.previous.passing if self.replaces_in_place else self.previous), replace=True)
        elif self.path and self._client.unload(self.name) and not self.replaces_in_place:
            self.check = self.check.noting(live_rules.name_not_retired(self.server.model(self.name)))

    def finish_undo(self) -> None:
        """Requests that ran during the switch may have left the new weights in the cache of the old path."""
        if self.path and (previous := self.previous) and self.replaces_in_place:
            self._mark_requests()
            if self._send_when_drained(str(previous if was_idle(*self._activity[1:3]) else previous.unused)):
                self._warn_if_slow(None)
        self.path = None

    def unload_versioned_name(self) -> None:
        if self._has_loaded and not self._is_adopted():
            for _ in range(4 * _LISTINGS if self._is_balanced else 1):
                if self._client.unload(self._versioned_name):
                    break
        self._has_loaded = False

    def _is_adopted(self) -> bool:
        """Whether another deployment has given the name to this same adapter, and needs its versioned name."""
        with contextlib.suppress(NotRunError, HttpError):  # a server that is out of time may still take the unload
            listed = self._client.adapters().get(self.name, "")
            return self._is_overtaken() and Path(listed).name.startswith(plain_name(self._versioned_name))
        return False

    def _send(self, name: str, path: str, *, replace: bool = False) -> None:
        check, folder = self.check, Spelling.of(path).folder
        if check.base and check.base.experts and self.previous and folder == self.previous.folder:
            old = read_adapter(self.paths.from_server(folder))  # its experts may be in the other layout
            check = check.updated(adapter=old) if old.config and old.tensors else check
        self._client.load(name, path, fused_experts=check.layers.has_fused_experts, replace=replace)

    def _mark_requests(self) -> None:
        self._test.queue_behind(self.check, self.name)
        self._activity.append(self._client.activity())

    def _warn_if_slow(self, faster: str | None) -> None:
        if not self.server.engine.switches_at_full_speed:
            self.check = self.check.noting(live_rules.slow_after_switch(self.name, faster))

    def _send_when_drained(self, path: str) -> bool:
        """False if another deployment has taken the name meanwhile."""
        if reason := wait_for_requests(self._client, self.name, self._activity[-1], self.server.timeout / 2):
            self.check = self.check.noting(live_rules.earlier_requests(reason))
        if self._is_overtaken():
            return False
        self._send(self.name, path, replace=True)
        return True


def _several_addresses(url: str) -> str | None:
    host = urlsplit(url).hostname
    with contextlib.suppress(OSError, ValueError, DeadlineError):
        found = within(10, lambda: socket.getaddrinfo(host, None, socket.AF_INET))
        addresses = {address for *_, (address, *_) in found if not ipaddress.ip_address(address).is_loopback}
        return f"{host} has {len(addresses)} addresses" if len(addresses) > 1 else None
    return None
