"""The commands at ten times a usual size, as whole processes: python -m benchmarks.scale"""

import itertools
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.measure import run, show, timed
from benchmarks.verify import COMMAND, llama

SMALL = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 4}


def checkpoints(folder: Path, times: int) -> list[object]:
    adapter = llama(folder, 4, **SMALL)
    for step in range(200 * times):
        shutil.copytree(adapter, folder / f"run/checkpoint-{step}", copy_function=os.link)
    return ["verify", folder / "run"]


def repair(folder: Path, times: int) -> list[object]:
    adapter = llama(folder, 32, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32 * times)
    (adapter / "adapter_model.safetensors").rename(adapter / "model.safetensors")
    return ["fix", adapter, "--out", folder / "out"]


def log(folder: Path, times: int) -> list[object]:
    folder.mkdir()
    line = "INFO Avg prompt throughput: 812.4 tokens/s, Running: 3 reqs, GPU KV cache usage: 4.2%\n"
    with (folder / "log").open("w") as file:
        file.writelines(itertools.repeat(line, times * 10**7 // len(line)))
        file.write("cannot find -lcuda")
    return ["explain", folder / "log"]


def compare(what: str, build: Callable[[Path, int], list[object]]) -> None:
    results = []
    for times in (1, 10):
        with tempfile.TemporaryDirectory() as scratch:
            results.append(timed(COMMAND, *build(Path(scratch, "work"), times)))
    (time, memory), (more_time, more_memory) = results
    ours = f"{more_time:.1f} s, {more_memory / 1e6:.0f} MB"
    usual = f"{time:.1f} s, {memory / 1e6:.0f} MB"
    growth = more_time / time, more_memory / memory
    show(what, ours, usual, f"{growth[0]:.1f} and {growth[1]:.1f} times", max(growth) <= 12)


if __name__ == "__main__":
    run(COMMAND, "--version")  # into the page cache
    compare("`verify` on 2,000 checkpoints, beside 200", checkpoints)
    compare("`fix` on 1.7 GB, beside 170 MB", repair)
    compare("`explain` on a log of 100 MB, beside 10 MB", log)
