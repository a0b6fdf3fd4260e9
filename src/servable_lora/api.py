"""The functions that programs call."""

import contextlib
import os
from collections.abc import Iterable

from servable_lora import pipeline, reading
from servable_lora.errors import UsageError
from servable_lora.model.files import expanded
from servable_lora.reading import StrPath
from servable_lora.report import Report
from servable_lora.smoke.options import Smoke, as_smoke
from servable_lora.target.server import Wish


def verify(
    path: StrPath | Iterable[StrPath],
    *,
    base: StrPath | None = None,
    vllm: str | None = None,
    vllm_args: str | None = None,
    smoke: Smoke | str | None = None,
    trust_remote_code: bool = False,
    progress: reading.NamedProgress | None = None,
) -> Report:
    """Judge whether vLLM serves an adapter, or each adapter of a training run, as it was trained.

    Args:
        path: An adapter's folder, a training run's output folder, an adapter's Hub id, or several of them.
        base: The base model's folder or Hub id. By default, the one that the adapter records.
        vllm: The vLLM version. By default the smoke test's, the manifest's, the installed one, or the newest known.
        vllm_args: The flags of a server that already exists. Without them, the report's command has what is needed.
        smoke: Also try it in a real vLLM: `"loader"`, `"engine"`, a running server's URL, or a `Smoke`.
        trust_remote_code: Whether a smoke test may run code that comes with the base.
        progress: Called with an adapter's path, the bytes of its weights read so far, and their total.

    Raises:
        UsageError: A path does not exist, or an argument is malformed. A bad adapter raises nothing.
    """
    wish, options = Wish.of(vllm, vllm_args), as_smoke(smoke)
    if options is None:
        return Report(tuple(map(pipeline.assess, reading.read(path, base, wish, progress))))

    from servable_lora.smoke.tester import Tester  # a static check has no use for it, and should start quickly

    with contextlib.closing(Tester(options, trust_remote_code=trust_remote_code)) as tester:
        subjects = [each.having(smoke=None) for each in reading.read(path, base, tester.aim(wish), progress)]
        return Report(tuple(map(pipeline.assess, tester.test(subjects))))


def fix(
    path: StrPath,
    *,
    out: StrPath,
    base: StrPath | None = None,
    vllm: str | None = None,
    vllm_args: str | None = None,
    merge: bool = False,
    shards: StrPath | None = None,
    config: StrPath | None = None,
    initial_adapter: StrPath | None = None,
    trust_remote_code: bool = False,
) -> Report:
    """Repair an adapter exactly, into a new folder, and judge the result. The input is never changed.

    Args:
        path: An adapter's folder or Hub id, or a checkpoint.
        out: A new or empty folder. It is not written if the result would not be servable, unless shards were rebuilt.
        base: As for `verify`.
        vllm: As for `verify`. It decides which conversions are needed.
        vllm_args: As for `verify`.
        merge: Write a whole model in place of an adapter.
        shards: A DeepSpeed or FSDP checkpoint of the same step, if `path` has no shards of its own.
        config: The `adapter_config.json` that training used, if the one in `path` is missing or wrong.
        initial_adapter: For PiSSA and its kin, the adapter as it was before the first step.
        trust_remote_code: Has no effect, since no repair runs any of the base's code.

    Raises:
        UsageError: A path is wrong, or `out` holds something. A refused repair raises nothing.
    """
    from servable_lora.repair.fix import Request
    from servable_lora.repair.fix import fix as run

    if not (os.fspath(path) and os.fspath(out)):
        raise UsageError("A path is empty. Give an adapter's folder, and a new folder for the result.")
    others = (None if each is None else expanded(each) for each in (shards, config, initial_adapter))
    return Report((run(Request(path, expanded(out), base, Wish.of(vllm, vllm_args), merge, *others)),))
