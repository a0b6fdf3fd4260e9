"""`verify`."""

import contextlib
from collections.abc import Iterable

from servable_lora.artifacts.report import Report
from servable_lora.engines.choice import TargetOptions
from servable_lora.errors import NotRunError, UsageError
from servable_lora.smoke.settings import Smoke, as_smoke, find_python
from servable_lora.storage.paths import StrPath
from servable_lora.workflows.reading import NamedProgress, Reader
from servable_lora.workflows.repair_command import RepairCommands
from servable_lora.workflows.reporting import reports_of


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

    Returns:
        A row for each adapter and engine.

    Raises:
        UsageError: A path does not exist, or an argument is malformed. A bad adapter raises nothing.
    """
    options, smoke = TargetOptions.of(vllm, vllm_args, sglang, sglang_args), as_smoke(smoke)
    for key, python in ((k, p) for k, p in {"vllm": vllm_python, "sglang": sglang_python}.items() if p):
        from servable_lora.smoke.children import find_installation

        try:
            options = options.with_installation(find_installation(find_python(python), key))
        except NotRunError as error:
            raise UsageError(f"{error.detail} {error.remedy}") from None
    with contextlib.ExitStack() as stack:
        if smoke:
            from servable_lora.smoke.tester import SmokeTester  # a static check should start quickly

            tester = stack.enter_context(contextlib.closing(SmokeTester(smoke, trust_remote_code=trust_remote_code)))
            options = tester.with_its_version(options)
        reader = Reader(base, options, progress)
        checks = tester.test([each.with_smokes() for each in reader.read(path)]) if smoke else reader.read(path)
        commands = RepairCommands(reader, base)
        return Report(tuple(row for check in checks for row in commands.add_to(reports_of(check), check)))
