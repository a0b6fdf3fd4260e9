"""`audit`: does a running server still answer as its adapters were trained? It loads and unloads nothing."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from servable_lora.artifacts.adapter import Adapter, holds_adapter
from servable_lora.artifacts.discovery import Location, locate_last, look
from servable_lora.artifacts.evidence import Reference
from servable_lora.artifacts.facts import AdapterFacts
from servable_lora.artifacts.findings import verdict_of
from servable_lora.artifacts.folder_names import copy_of, step_of
from servable_lora.artifacts.lora_config import CONFIG_FILE
from servable_lora.artifacts.report import AdapterReport, OnServer, Report
from servable_lora.engines.choice import EngineChoices
from servable_lora.engines.server_client import TEMPORARY_PREFIX
from servable_lora.errors import NotRunError, UsageError
from servable_lora.formats.chat_files import ChatSource, OwnChat, read_chats
from servable_lora.rules import Check, live_rules
from servable_lora.rules.rule import Observation
from servable_lora.smoke import reference
from servable_lora.smoke.server_session import Clock, ServerSession, may_be_asked
from servable_lora.smoke.server_test import ServerTest
from servable_lora.storage import hub
from servable_lora.storage.paths import StrPath, expanded
from servable_lora.workflows.on_server import check_for_server, failure, row
from servable_lora.workflows.reading import NamedProgress, Reader

_MOST_TIMEOUTS = 2


def audit(
    url: str,
    *,
    adapters: StrPath | None = None,
    base: StrPath | None = None,
    vllm_args: str | None = None,
    timeout: float = 300,
    progress: NamedProgress | None = None,
    sglang_args: str | None = None,
    chats: ChatSource | None = None,
) -> Report:
    """Check each adapter that a running vLLM or SGLang lists against its files and its manifest. It needs no torch.

    Args:
        url: The server. Its key goes in `VLLM_API_KEY` or `SGLANG_API_KEY`.
        adapters: The folder that holds the adapters on this machine, if that is not where the server has them.
        base: As for `verify`.
        vllm_args: The server's flags, which vLLM does not show.
        timeout: The seconds that the server gets for each adapter.
        progress: As for `verify`.
        sglang_args: Flags of an SGLang server. It shows those that the rules read by itself.
        chats: Your own conversations, as for `compare`. Comparing their answers needs torch.

    Returns:
        A row for each adapter. A server that does not answer, or has no adapter, gives one inconclusive row.

    Raises:
        UsageError: An argument is wrong.
    """
    choices = EngineChoices.of(vllm_args=vllm_args, sglang_args=sglang_args)
    session = ServerSession(url, choices, Clock(timeout))
    own_chats = read_chats(chats)
    root = None
    if adapters is not None:
        root = expanded(adapters)
    if root and not os.path.isdir(root):  # noqa: PTH112
        raise UsageError(f"{adapters} is not a folder. Pass the one that holds the server's adapters with --adapters.")

    try:
        with session.step():
            session.connect()
            listed = session.client.adapters()
            test = ServerTest(session.client, None)
            activity = session.client.activity()
    except NotRunError as error:
        return Report((_without_files(session, OnServer(url), failure(error)),))

    reader = Reader(base, progress)
    checks: dict[Path, Check] = {}
    references: dict[Path, Reference] = {}
    rows = []
    for name, path in listed.items():
        if name.startswith(TEMPORARY_PREFIX):
            continue
        place = OnServer(url, session.model(name), path)
        location = _find(name, path, root)
        if location is None:
            rows.append(_without_files(session, place, live_rules.files_not_found(session.engine, path)))
            continue

        if location.folder not in checks:  # a deployed adapter has two names
            checks[location.folder] = check_for_server(session, reader.read_one(location), location.manifest)
            references[location.folder] = _reference(checks[location.folder], own_chats, timeout)
        check = _ask(session, test, checks[location.folder], references[location.folder], name)
        if activity and activity.started and _may_be_saved_again(check, activity.started):
            check = check.noting(live_rules.saved_since_start())
        rows.append(row(check, place))

    if not rows:
        rows.append(_without_files(session, OnServer(url), live_rules.nothing_served()))
    return Report(tuple(rows))


def _reference(check: Check, chats: tuple[OwnChat, ...], timeout: float) -> Reference:
    recorded = reference.recorded(check)
    if chats and may_be_asked(check):
        return reference.thorough(check, recorded, chats, timeout, trust_remote_code=False)
    return recorded


def _ask(session: ServerSession, test: ServerTest, check: Check, trained: Reference, name: str) -> Check:
    """Test the adapter under the name that it has on the server."""
    if not may_be_asked(check):
        return check
    if session.timeouts >= _MOST_TIMEOUTS:
        cause = f"The server did not answer in time for {_MOST_TIMEOUTS} adapters in a row, so no more were tried."
        return check.noting(failure(NotRunError(cause, "See its log, or set a longer timeout.")))

    test.loaded_as = lambda: name
    try:
        with session.step():
            return session.examine(test, check, trained)
    except NotRunError as error:
        return check.noting(failure(error))


def _may_be_saved_again(check: Check, since: float) -> bool:
    """Whether the weights were written after `since`, in a folder that a trainer may write to again."""
    weights_file = check.adapter.weights_file
    if not weights_file:
        return False
    try:
        if copy_of(check.folder) or check.folder.name.startswith("step-"):
            return False
        return (check.folder / weights_file).stat().st_mtime > since
    except OSError:
        return False


def _without_files(session: ServerSession, place: OnServer, observation: Observation) -> AdapterReport:
    """Return the row for a server or an adapter of which there are no files to check."""
    engine = session.engine
    check = Check(AdapterFacts(Path(), Adapter()), engine).noting(observation)
    findings = tuple(result.finding() for result in check.judgement.results if result.rule in live_rules.rules)
    version = "unknown"
    if engine.source == "smoke":
        version = str(engine.version)
    path = place.path or place.url
    return AdapterReport(path, verdict_of(findings), version, "static", findings, None, engine=engine.key, server=place)


def _find(name: str, path: str, root: Path | None) -> Location | None:
    """Return where this machine has the adapter that the server has loaded from `path`."""
    for folder in _candidates(path, root):
        with contextlib.suppress(OSError, ValueError):
            if holds_adapter(folder):
                return _location_of(folder)
    with contextlib.suppress(UsageError, ValueError):
        return _find_by_name(name, path, root)
    return None


def _location_of(folder: Path) -> Location:
    """Return this very folder, because the server reads it whatever a manifest there points to."""
    location = look(folder, (), None)
    if location.folder == folder:
        return location
    return Location(folder, folder, step=location.step)


def _find_by_name(name: str, path: str, root: Path | None) -> Location | None:
    """Look for the adapter in the folder under `root` that has its name."""
    # Other files must not stand in for a folder that has gone, as an old checkpoint has.
    may_be_gone = step_of(Path(path)) is not None or os.path.isdir(Path(path).parent)  # noqa: PTH112
    if root is None or may_be_gone or ".." in PurePosixPath(name).parts:
        return None

    location = locate_last(root / name.lstrip("/"), or_checkpoint=False)
    if holds_adapter(location.folder):
        return location
    return None


def _candidates(path: str, root: Path | None) -> Iterator[Path]:
    """Yield the local folders that may hold the adapter, the most specific first."""
    parts = PurePosixPath(path.lstrip("/")).parts
    if root and ".." not in parts:
        for start in range(min(len(parts), 64)):
            yield root.joinpath(*parts[start:])
    if parts:
        yield Path(path)

    snapshot = hub.cached(path, None, CONFIG_FILE)
    if snapshot:
        yield snapshot
    if root:
        root_name = root.resolve().name
        if not parts or parts[-1] == root_name:
            yield root
