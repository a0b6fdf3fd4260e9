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
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import huggingface_hub
import transformers

from benchmarks.measure import seconds, show
from servable_lora import deploy, status
from tests.support import sglang, vllm
from tests.support.adapters import train_adapter

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWER_TOKENS = 16


@contextlib.contextmanager
def looping(request: Callable[[], object]) -> Iterator[list[float]]:
    """One client that never pauses. Yield the seconds of its requests."""
    done = threading.Event()
    latencies = []

    def client() -> None:
        while not done.is_set():
            latencies.append(seconds(request))

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(client)
        try:
            yield latencies
        finally:
            done.set()
        running.result()


def measure(name: str, engine, adapters: list[Path]) -> None:
    """The client asks for an adapter. On vLLM there is room for only one, for which the checks compete."""
    engine.load(adapters[0], "other")
    request = partial(engine.generate, "other", ANSWER_TOKENS)
    request()
    usual = statistics.median(seconds(request) for _ in range(3))
    with looping(request) as latencies:
        started = time.perf_counter()
        report = deploy(adapters[1], to=engine.url, name="pirate")
        taken = time.perf_counter() - started

    during = statistics.median(latencies)
    worst = max(latencies)
    ours = f"{during:.1f} s, and {worst:.1f} s at most"
    result = f"{during / usual:.1f} times, and {worst / usual:.1f} at most"
    show(f"{name}: a client during a deployment", ours, f"{usual:.1f} s", result, worst <= 2 * usual)
    show(f"{name}: that deployment", f"{taken:.0f} s", "", report.verdict, report.verdict == "servable")

    taken = seconds(lambda: status(engine.url))
    show(f"{name}: `status`", f"{taken:.2f} s", "", "", taken <= 1)


def main(*engines: str) -> None:
    base = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    os.environ["SGLANG_ADMIN_API_KEY"] = sglang.ADMIN_KEY
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with contextlib.redirect_stdout(io.StringIO()):
            adapters = [train_adapter(base, folder / f"run-{number}", 2 + number)[0].path for number in range(2)]

        if "vllm" in engines:
            with vllm.engine(["vllm", "serve", base, "--enable-lora"], folder) as engine:
                measure("vLLM", engine, adapters)
        if "sglang" in engines:
            with sglang.launcher(folder) as serve, serve(sglang.command(base)) as engine:
                measure("SGLang", engine, adapters)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    logging.getLogger("servable_lora").setLevel(logging.WARNING)
    main(*sys.argv[1:] or ["vllm", "sglang"])
