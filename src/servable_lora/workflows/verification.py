"""`verify`: check adapters for each engine, with or without a smoke test."""

import contextlib
from collections.abc import Iterable, Sequence

from servable_lora.artifacts.facts import AdapterFacts
from servable_lora.artifacts.report import AdapterReport, Report
from servable_lora.engines import registry
from servable_lora.engines.choice import EngineChoices
from servable_lora.errors import NotRunError, UsageError
from servable_lora.formats.chat_files import ChatSource, OwnChat, read_chats
from servable_lora.rules import Check
from servable_lora.smoke.settings import Smoke, as_smoke, find_python
from servable_lora.storage.paths import StrPath
from servable_lora.workflows.measuring import checks_for
from servable_lora.workflows.reading import NamedProgress, Reader
from servable_lora.workflows.repair_command import RepairCommands
from servable_lora.workflows.reporting import reports_of
from servable_lora.workflows.required_evidence import required_names, requiring


def verify(
    path: StrPath | Iterable[StrPath],
    *,
    base: StrPath | None = None,
    vllm: str | None = None,
    vllm_args: str | None = None,
    smoke: Smoke | str | None = None,
    trust_remote_code: bool = False,
    progress: NamedProgress | None = None,
    vllm_python: StrPath | None = None,
    sglang: str | None = None,
    sglang_args: str | None = None,
    sglang_python: StrPath | None = None,
    chats: ChatSource | None = None,
    require: Sequence[str] | str | None = None,
) -> Report:
    """Check whether vLLM or SGLang serves an adapter, or each adapter of a training run, as it was trained.

    Args:
        path: An adapter's folder, a training run's output folder, an adapter's Hub id, or several of them.
        base: The base model's folder or Hub id. By default, the one that the adapter records.
        vllm: The vLLM version. By default the smoke test's, the manifest's, the installed one, or the newest known.
        vllm_args: The flags of a server that already exists. Without them, the report's command has what is needed.
        smoke: Also try it in a real vLLM: `"loader"`, `"engine"`, a running server's URL, or a `Smoke`.
        trust_remote_code: Whether a smoke test may run code that comes with the base.
        progress: Called with an adapter's path, the bytes of its weights read so far, and their total.
        vllm_python: The server's Python. It shows vLLM's version, and whether that is a CPU build.
        sglang: As `vllm`. This or the next two ask for SGLang: alone, or beside vLLM if an argument names that too.
        sglang_args: As `vllm_args`.
        sglang_python: As `vllm_python`.
        chats: Your own conversations for the smoke test, as for `compare`.
        require: Names from a row's `checks`, such as `"file hashes"`. Without that evidence, it is inconclusive.

    Returns:
        A row for each adapter and engine.

    Raises:
        UsageError: A path does not exist, or an argument is malformed. A bad adapter raises nothing.
    """
    choices = EngineChoices.of(vllm=vllm, vllm_args=vllm_args, sglang=sglang, sglang_args=sglang_args)
    smoke = as_smoke(smoke)
    choices = with_pythons(choices, vllm_python=vllm_python, sglang_python=sglang_python)
    return verify_on(
        choices,
        path,
        base=base,
        smoke=smoke,
        trust_remote_code=trust_remote_code,
        progress=progress,
        chats=chats,
        require=require,
    )


def verify_on(
    choices: EngineChoices,
    path: StrPath | Iterable[StrPath],
    *,
    base: StrPath | None = None,
    smoke: Smoke | None = None,
    trust_remote_code: bool = False,
    progress: NamedProgress | None = None,
    chats: ChatSource | None = None,
    require: Sequence[str] | str | None = None,
) -> Report:
    """Do the work of `verify` for any engines."""
    if chats is not None and (smoke is None or smoke.kind == "loader"):
        raise UsageError("The chats are for a test on a server. Add --smoke engine, or --smoke with a server's URL.")
    required = required_names(require)
    own_chats = read_chats(chats)
    reader = Reader(base, progress)
    adapters: Iterable[list[Check]]
    if smoke:
        adapters = _smoke_tested(reader.read(path), choices, smoke, trust_remote_code, own_chats)
    else:
        adapters = (checks_for(facts, choices) for facts in reader.read(path))

    commands = RepairCommands(reader, base)
    rows: list[AdapterReport] = []
    for checks in adapters:
        gated = [requiring(check, required) for check in checks]
        rows += commands.add_to(reports_of(gated), checks)
    return Report(tuple(rows))


def with_pythons(choices: EngineChoices, **arguments: StrPath | None) -> EngineChoices:
    """Add the engine in each `KEY_python` that is given, in the version that it has."""
    for engine in registry.registered():
        python = arguments.get(f"{engine.key}_python")
        if not python:
            continue

        from servable_lora.smoke.children import find_installation  # a static check should start quickly

        try:
            installation = find_installation(find_python(python), engine.key)
            choices = choices.with_installation(engine.key, installation)
        except NotRunError as error:
            raise UsageError(f"{error.detail} {error.remedy}") from None
    return choices


def _smoke_tested(
    adapters: Iterable[AdapterFacts],
    choices: EngineChoices,
    smoke: Smoke,
    trust_remote_code: bool,
    chats: tuple[OwnChat, ...],
) -> list[list[Check]]:
    from servable_lora.smoke.tester import SmokeTester  # a static check should start quickly

    with contextlib.closing(SmokeTester(smoke, trust_remote_code=trust_remote_code, chats=chats)) as tester:
        choices = tester.with_its_version(choices)
        untested = []
        for facts in adapters:
            untested.append([check.with_smoke(None) for check in checks_for(facts, choices)])
        return tester.test(untested)
