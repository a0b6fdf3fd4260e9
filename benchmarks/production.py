"""What a deployment and a bucket cost: python -m benchmarks.production"""

import contextlib
import io
import logging
import os
import shutil
import statistics
import tempfile
from functools import partial
from pathlib import Path

import transformers

from benchmarks.measure import seconds, show, timed
from benchmarks.scale import SMALL
from benchmarks.verify import COMMAND, llama
from servable_lora import audit, deploy, verify
from servable_lora.artifacts.manifest import read_manifest
from servable_lora.engines.vllm.client import VllmClient
from servable_lora.formats.chat_templates import with_own
from tests.support import s3, tiny, vllm
from tests.support.adapters import train_adapter

ROUNDS = 7


def deployment(folder: Path) -> None:
    """On a tiny model, where the server's own work hides the least of ours."""
    base = tiny.save_base(folder / "base")
    with contextlib.redirect_stdout(io.StringIO()):
        adapters = [train_adapter(base, folder / f"run-{n}", 10 + 2 * n)[0].path for n in range(ROUNDS + 1)]
    with vllm.engine(["vllm", "serve", str(base), "--enable-lora"], folder) as engine:
        server = VllmClient(engine.url, None, lambda: 600, is_shared=True)

        def bare(adapter: Path) -> None:
            name = engine.load(adapter)
            ids = read_manifest(adapter).probe.token_ids[:33]  # enough in float32
            for model in (str(base), name):
                server.log_probabilities(model, ids)
            for chat in with_own(()).values():
                server.chat_prompt(str(base), chat)

        def switch(adapter: Path) -> None:
            (row,) = deploy(adapter, to=engine.url, name="pirate").adapters
            assert row.verdict == "servable"
            assert row.evidence == "parity"
            assert row.server.changed is True

        def audited(count: int) -> float:
            reports = []
            engine.unload_all()
            for number in range(count):
                engine.load(shutil.copytree(adapters[0], folder / f"audit-{count}/{number}"))
            taken = seconds(lambda: reports.append(audit(engine.url)))
            assert [row.evidence for row in reports[-1].adapters] == ["parity"] * count
            return taken

        times = [[seconds(partial(each, adapter)) for each in (switch, bare)] for adapter in adapters][1:]
        show_growth("`audit` of 50 adapters, beside 5", audited(5), audited(50))
    ours, floor = map(statistics.median, zip(*times, strict=True))
    baseline = f"{floor:.2f} s for one load and the requests of parity"
    show("A switch with parity", f"{ours:.2f} s", baseline, f"{ours / floor:.2f} times", ours <= 3 * floor)


def show_growth(what: str, usual: float, tenfold: float) -> None:
    show(what, f"{tenfold:.1f} s", f"{usual:.1f} s", f"{tenfold / usual:.1f} times", tenfold <= 12 * usual)


def long_run_in_a_bucket(folder: Path) -> None:
    adapter = llama(folder, 4, **SMALL)
    times = []
    with s3.server(folder) as storage:
        os.environ.update(storage.variables, SERVABLE_LORA_CACHE=str(folder / "cache"))
        for count in (50, 500):
            for step in range(count):
                storage.put_folder(adapter, f"s3://{s3.BUCKET}/{count}/checkpoint-{step}")
            times.append(timed(COMMAND, "verify", f"s3://{s3.BUCKET}/{count}")[0])
    show_growth("`verify` on 500 checkpoints in a bucket, beside 50", *times)


def bucket(folder: Path) -> None:
    adapter = llama(folder, 16, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32)
    url = f"s3://{s3.BUCKET}/run"
    size = 3 * sum(path.stat().st_size for path in adapter.iterdir())
    with s3.server(folder) as storage, s3.watched(storage) as proxy:
        for step in range(3):
            storage.put_folder(adapter, f"{url}/checkpoint-{step}")
        os.environ.update(storage.variables, AWS_ENDPOINT_URL=proxy.url, SERVABLE_LORA_CACHE=str(folder / "cache"))
        for what in ("`verify` on a bucket", "The same again"):
            proxy.seen.clear()
            assert verify(url).verdict == "servable"
            read = sum(length for _, path, length in proxy.seen if "list-type" not in path)
            show(
                what,
                f"{read / 1e6:.1f} MB read",
                f"{size / 1e6:.1f} MB stored",
                f"{read / size:.2f} times",
                read <= size,
            )


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    logging.getLogger("servable_lora").setLevel(logging.WARNING)
    for measure in (deployment, bucket, long_run_in_a_bucket):
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch))
