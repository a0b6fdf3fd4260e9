"""`audit`: does a running server still answer as its adapters were trained? It loads and unloads nothing."""

from collections.abc import Callable, Sequence
from pathlib import Path

from servable_lora.artifacts.evidence import Reference
from servable_lora.artifacts.folder_names import copy_of
from servable_lora.artifacts.report import OnServer, Report
from servable_lora.engines.choice import EngineChoices
from servable_lora.engines.server_client import TEMPORARY_PREFIX
from servable_lora.errors import NotRunError
from servable_lora.formats.chat_files import ChatSource, OwnChat, read_chats
from servable_lora.rules import Check, live_rules
from servable_lora.smoke import reference
from servable_lora.smoke.server_session import Clock, ServerSession, may_be_asked
from servable_lora.smoke.server_test import ServerTest
from servable_lora.storage.paths import StrPath
from servable_lora.workflows.on_server import check_for_server, failure, row, row_without_files
from servable_lora.workflows.reading import NamedProgress, Reader
from servable_lora.workflows.required_evidence import required_names, requiring
from servable_lora.workflows.served_folders import adapters_root, find_served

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
    require: Sequence[str] | str | None = None,
    on_step: Callable[[str], None] | None = None,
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
        require: As for `verify`.
        on_step: As for `deploy`.

    Returns:
        A row for each adapter. A server that does not answer, or has no adapter, gives one inconclusive row.

    Raises:
        UsageError: An argument is wrong.
    """
    choices = EngineChoices.of(vllm_args=vllm_args, sglang_args=sglang_args)
    session = ServerSession(url, choices, Clock(timeout))
    own_chats = read_chats(chats)
    required = required_names(require)
    root = adapters_root(adapters)
    session.on_step = on_step

    try:
        with session.step():
            session.connect()
            listed = session.client.adapters()
            test = ServerTest(session.client, None)
            activity = session.client.activity()
    except NotRunError as error:
        return Report((row_without_files(session, OnServer(url), failure(error)),))

    reader = Reader(base, progress)
    checks: dict[Path, Check] = {}
    references: dict[Path, Reference] = {}
    rows = []
    for name, path in listed.items():
        if name.startswith(TEMPORARY_PREFIX):
            continue
        place = OnServer(url, session.model(name), path)
        location = find_served(name, path, root)
        if location is None:
            rows.append(row_without_files(session, place, live_rules.files_not_found(session.engine, path)))
            continue

        if location.folder not in checks:  # a deployed adapter has two names
            checks[location.folder] = check_for_server(session, reader.read_one(location), location.manifest)
            references[location.folder] = _reference(checks[location.folder], own_chats, timeout)
        check = _ask(session, test, checks[location.folder], references[location.folder], name)
        if activity and activity.started and _may_be_saved_again(check, activity.started):
            check = check.noting(live_rules.saved_since_start())
        rows.append(row(requiring(check, required), place))

    if not rows:
        rows.append(row_without_files(session, OnServer(url), live_rules.nothing_served()))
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
    session.announce(f"Checking {name}")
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
