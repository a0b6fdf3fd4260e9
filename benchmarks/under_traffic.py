"""What a deployment does to a server's other clients: python -m benchmarks.under_traffic [vllm|sglang]"""

import contextlib
import io
import logging
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import huggingface_hub
import transformers

from benchmarks.measure import seconds, show
from servable_lora import deploy, rollback, status
from tests.support import sglang, vllm
from tests.support.adapters import train_adapter

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWER_TOKENS = 16


@contextlib.contextmanager
def looping(engine, model: str | None) -> Iterator[list[float]]:
    """One client that never pauses. Yield the seconds of its requests."""
    done = threading.Event()
    latencies = []

    def client() -> None:
        while not done.is_set():
            latencies.append(seconds(partial(engine.generate, model, ANSWER_TOKENS)))

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(client)
        try:
            yield latencies
        finally:
            done.set()
        running.result()


def measure(name: str, engine, adapters: list[Path], base_name: str | None) -> None:
    """The first client asks for an adapter. On vLLM there is room for only one, for which the checks compete."""
    engine.load(adapters[0], "other")
    deploy(adapters[0], to=engine.url, name="pirate")
    for adapter, model, what in [(adapters[1], "other", "an adapter"), (adapters[2], base_name, "the base model")]:
        engine.generate(model, ANSWER_TOKENS)
        usual = statistics.median(seconds(partial(engine.generate, model, ANSWER_TOKENS)) for _ in range(3))
        with looping(engine, model) as latencies:
            started = time.perf_counter()
            report = deploy(adapter, to=engine.url, name="pirate")
            taken = time.perf_counter() - started
        assert report.verdict == "servable", report

        during = statistics.median(latencies)
        ours = f"{during:.1f} s, and {max(latencies):.1f} s at most, for {taken:.0f} s"
        result = f"{during / usual:.1f} times, and {max(latencies) / usual:.1f} at most"
        show(
            f"{name}: a client of {what}, during a deployment",
            ours,
            f"{usual:.1f} s",
            result,
            max(latencies) <= 2 * usual,
        )

    taken = seconds(lambda: status(engine.url))
    show(f"{name}: `status`", f"{taken:.2f} s", "", "", taken <= 1)
    assert rollback("pirate", to=engine.url).verdict == "servable"


def main(*engines: str) -> None:
    base = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    os.environ["SGLANG_ADMIN_API_KEY"] = sglang.ADMIN_KEY
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with contextlib.redirect_stdout(io.StringIO()):
            adapters = [train_adapter(base, folder / f"run-{number}", 2 + number)[0].path for number in range(3)]

        if "vllm" in engines:
            with vllm.engine(["vllm", "serve", base, "--enable-lora"], folder) as engine:
                measure("vLLM", engine, adapters, base)
        if "sglang" in engines:
            with sglang.launcher(folder) as serve, serve(sglang.command(base)) as engine:
                measure("SGLang", engine, adapters, None)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    logging.getLogger("servable_lora").setLevel(logging.WARNING)
    main(*sys.argv[1:] or ["vllm", "sglang"])
