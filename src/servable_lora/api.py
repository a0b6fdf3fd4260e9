"""The functions that programs call."""

import contextlib
from collections.abc import Callable, Iterable

from servable_lora import pipeline
from servable_lora.pipeline import StrPath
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
    progress: Callable[[str, int, int], None] | None = None,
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
        return Report(tuple(map(pipeline.assess, pipeline.read(path, base, wish, progress))))

    from servable_lora.smoke.tester import Tester  # a static check has no use for it, and should start quickly

    with contextlib.closing(Tester(options, trust_remote_code=trust_remote_code)) as tester:
        subjects = [each.having(smoke=None) for each in pipeline.read(path, base, tester.aim(wish), progress)]
        return Report(tuple(map(pipeline.assess, tester.test(subjects))))
