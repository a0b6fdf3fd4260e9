"""What `servable-lora verify` costs, as a whole process: python -m benchmarks.verify"""

import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import shapes
from benchmarks.measure import medians, run, show, timed

COMMAND = Path(sys.executable).with_name("servable-lora")
SHA256 = "import hashlib, sys; [hashlib.file_digest(open(path, 'rb'), 'sha256') for path in sys.argv[1:]]"
ON_ALL_CORES = (
    "import concurrent.futures, hashlib, os, sys, numpy; pool = concurrent.futures.ThreadPoolExecutor(os.cpu_count());"
    "list(pool.map(lambda path: hashlib.file_digest(open(path, 'rb'), 'sha256'), sys.argv[1:]))"
)


def llama(folder: Path, rank: int, **sizes: int) -> Path:
    layers = shapes.llama_layers(config := shapes.LLAMA_70B | sizes)
    return shapes.save_adapter(folder / "adapter", shapes.save_base(folder / "base", config, layers), layers, rank)


def large(folder: Path) -> None:
    adapter = llama(folder, 64)
    weights = adapter / "adapter_model.safetensors"
    verify = partial(run, COMMAND, "verify", adapter)
    ours, once = medians(verify, partial(run, sys.executable, "-c", SHA256, weights), rounds=7)
    what = f"Llama 70B's shapes, rank 64, {weights.stat().st_size / 1e9:.2f} GB"
    show(what, f"{ours:.2f} s", f"{once:.2f} s for SHA-256", f"{ours / once:.2f} times", ours <= 1.3 * once)
    peak = timed(COMMAND, "verify", adapter)[1] / 1e6
    show("Its peak memory", f"{peak:.0f} MB", "", "of 200 MB allowed", peak < 200)


def whole_run(folder: Path) -> None:
    adapter = llama(folder, 32, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32)
    copies = [shutil.copytree(adapter, folder / f"run/checkpoint-{step}") for step in range(10)]
    files = [copy / "adapter_model.safetensors" for copy in copies]
    hash_all = partial(run, sys.executable, "-c", ON_ALL_CORES, *files)
    ours, least = medians(partial(run, COMMAND, "verify", folder / "run"), hash_all, rounds=7)
    baseline = f"{least:.2f} s to import numpy and hash on all cores"
    show("Ten checkpoints of 170 MB", f"{ours:.2f} s", baseline, f"{ours / least:.2f} times", ours <= 1.3 * least)


def small(folder: Path) -> None:
    adapter = llama(folder, 16, hidden_size=576, intermediate_size=1536, num_hidden_layers=30)
    numpy = partial(run, sys.executable, "-c", "import numpy")
    ours, floor = medians(partial(run, COMMAND, "verify", adapter), numpy, rounds=21)
    show(
        "A small adapter",
        f"{ours:.3f} s",
        f"{floor:.3f} s to import numpy",
        f"{ours / floor:.1f} times",
        ours <= 1.6 * floor,
    )


def mixture(folder: Path, tensors: int) -> Path:
    parts = {"gate_proj": (32, 64), "up_proj": (32, 64), "down_proj": (64, 32)}
    layers = {
        f"model.layers.{layer}.mlp.experts.{expert}.{part}": shape
        for layer in range(tensors // 600 + 1)
        for expert in range(100)
        for part, shape in parts.items()
    }
    base = shapes.save_base(
        folder / "base", {"architectures": ["Qwen3MoeForCausalLM"]}, layers | {"model.embed_tokens": (8, 64)}
    )
    return shapes.save_adapter(folder / "adapter", base, layers, 4)


def many(folder: Path) -> None:
    adapters = [mixture(folder / str(tensors), tensors) for tensors in (0, 25_000, 100_000)]
    commands = [*([COMMAND, "verify", adapter] for adapter in adapters), [sys.executable, "-c", "import numpy"]]
    start, quarter, whole, floor = medians(*(partial(run, *command) for command in commands), rounds=5)
    show(
        "100,000 tensors",
        f"{whole:.2f} s",
        f"{floor:.3f} s to import numpy",
        f"{whole / floor:.1f} times",
        whole <= 10 * floor,
    )
    growth = (whole - start) / (quarter - start)
    show(
        "100,000 tensors, per expert",
        f"{whole:.2f} s",
        f"{quarter:.2f} s for 25,000",
        f"{growth:.1f} times",
        growth < 5,
    )


if __name__ == "__main__":
    for measure in (large, whole_run, small, many):
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch))
