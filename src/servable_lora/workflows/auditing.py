"""`audit`: does a running server still answer as its adapters were trained? It loads and unloads nothing."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from servable_lora.artifacts.adapter import Adapter, holds_adapter
from servable_lora.artifacts.discovery import Location, locate_last, look
from servable_lora.artifacts.folder_names import copy_of, step_of
from servable_lora.artifacts.lora_config import CONFIG_FILE
from servable_lora.artifacts.report import AdapterReport, OnServer, Report
from servable_lora.engines.choice import TargetOptions
from servable_lora.engines.protocol import TEMPORARY_PREFIX, Check
from servable_lora.errors import NotRunError, UsageError
from servable_lora.rules import CheckInput, live_rules
from servable_lora.rules.rule import Observation
from servable_lora.smoke.server_test import ServerTest
from servable_lora.storage import hub
from servable_lora.storage.paths import StrPath, expanded
from servable_lora.workflows.live_server import LiveServer, failure, may_be_asked, row
from servable_lora.workflows.reading import NamedProgress, Reader
from servable_lora.workflows.reporting import observed_only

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

    Returns:
        A row for each adapter. A server that does not answer, or has no adapter, gives one inconclusive row.

    Raises:
        UsageError: An argument is wrong.
    """
    options = TargetOptions.of(None, vllm_args, None, sglang_args)
    server, top = LiveServer(url, options, timeout), None if adapters is None else expanded(adapters)
    if top and not os.path.isdir(top):  # noqa: PTH112
        raise UsageError(f"{adapters} is not a folder. Pass the one that holds the server's adapters with --adapters.")
    try:
        with server.step():
            server.connect()
            listed = {n: path for n, path in server.client.adapters().items() if not n.startswith(TEMPORARY_PREFIX)}
            test, activity = ServerTest(server.client, None), server.client.activity()
    except NotRunError as error:
        return Report((_without_files(server, OnServer(url), failure(error)),))

    reader, read, rows = Reader(base, options, progress), dict[Path, Check](), []
    for name, path in listed.items():
        place = OnServer(url, server.model(name), path)
        if (location := _find(name, path, top)) is None:
            rows.append(_without_files(server, place, live_rules.files_not_found(path)))
            continue
        if location.folder not in read:  # a deployed adapter has two names
            read[location.folder] = server.check(reader.read_one(location), location.manifest)
        check = _ask(server, test, read[location.folder], name)
        if activity and activity.started and _may_be_saved_again(check, activity.started):
            check = check.noting(live_rules.saved_since_start())
        rows.append(row(check, place))
    return Report(tuple(rows) or (_without_files(server, OnServer(url), live_rules.nothing_served()),))


def _ask(server: LiveServer, test: ServerTest, check: Check, name: str) -> Check:
    if not may_be_asked(check):
        return check
    if server.timeouts >= _MOST_TIMEOUTS:
        cause = f"The server did not answer in time for {_MOST_TIMEOUTS} adapters in a row, so no more were tried."
        return check.noting(failure(NotRunError(cause, "See its log, or set a longer timeout.")))
    has_probe = check.probe and check.probe.task == check.task.kind
    test.loaded_as = lambda: name
    try:
        with server.step():
            return server.test(test, check, (has_probe and check.probe) or "no manifest records its output")
    except NotRunError as error:
        return check.noting(failure(error))


def _may_be_saved_again(check: Check, since: float) -> bool:
    with contextlib.suppress(OSError):
        if check.adapter.weights_file and not (copy_of(check.folder) or check.folder.name.startswith("step-")):
            return (check.folder / check.adapter.weights_file).stat().st_mtime > since
    return False


def _without_files(server: LiveServer, place: OnServer, observation: Observation) -> AdapterReport:
    return observed_only(CheckInput(Path(), Adapter(), server.engine).noting(observation), place)


def _find(name: str, path: str, top: Path | None) -> Location | None:
    """The server reads the very folder that it names, whatever a manifest there points to."""
    for folder in _candidates(path, top):
        with contextlib.suppress(OSError, ValueError):
            if holds_adapter(folder):
                found = look(folder, (), None)
                return found if found.folder == folder else Location(folder, folder, step=found.step)
    with contextlib.suppress(UsageError, ValueError):
        # Other files must not stand in for a folder that has gone, as an old checkpoint has.
        may_be_gone = step_of(Path(path)) is not None or os.path.isdir(Path(path).parent)  # noqa: PTH112
        if top and not may_be_gone and ".." not in PurePosixPath(name).parts:
            found = locate_last(top / name.lstrip("/"), or_checkpoint=False)
            return found if holds_adapter(found.folder) else None
    return None


def _candidates(path: str, top: Path | None) -> Iterator[Path]:
    """Under `top`, ever shorter endings of the server's path. Then that path itself, and `top` if it has that name."""
    parts = PurePosixPath(path.lstrip("/")).parts
    if top and ".." not in parts:
        yield from (top.joinpath(*parts[start:]) for start in range(min(len(parts), 64)))
    if parts:
        yield Path(path)
    if snapshot := hub.cached(path, None, CONFIG_FILE):
        yield snapshot
    if top and parts[-1:] in ((), (top.resolve().name,)):
        yield top
