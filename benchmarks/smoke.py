"""What a smoke test costs: python -m benchmarks.smoke"""

import tempfile
from functools import partial
from pathlib import Path

import transformers

from benchmarks.measure import medians, run, show, timed
from benchmarks.verify import COMMAND, llama
from tests.support import systems, tiny
from tests.support.adapters import save_adapter


def checkpoints(folder: Path) -> None:
    base = tiny.save_base(folder / "base")
    for step in range(10):
        save_adapter(base, folder / f"run/checkpoint-{step}", lora_alpha=10 + step)
    verify = partial(
        run, COMMAND, "verify", "--strict", "--smoke", "engine", "--vllm-python", systems.python_of("vllm")
    )
    one, ten = medians(partial(verify, folder / "run/checkpoint-0"), partial(verify, folder / "run"), rounds=1)
    show(
        "`engine`, ten checkpoints", f"{ten:.0f} s", f"{one:.0f} s for one", f"{ten / one:.2f} times", ten <= 1.5 * one
    )


def loader(folder: Path) -> None:
    _, peak = timed(
        COMMAND, "verify", llama(folder, 16), "--smoke", "loader", "--vllm-python", systems.python_of("official")
    )
    show("`loader`, Llama 70B's shapes, rank 16", f"{peak / 1e9:.2f} GB", "", "of 2 GB allowed", peak < 2e9)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    for measure in (loader, checkpoints):
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch))
