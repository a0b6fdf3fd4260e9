"""What the callback costs, or saves: python -m benchmarks.saves"""

import functools
import hashlib
import itertools
import logging
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import get_peft_model

from benchmarks.measure import medians, show
from servable_lora import ServableLoRA
from tests.support import systems, tiny

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 7


def lora_model(dtype: torch.dtype) -> Any:
    transformers.set_seed(0)
    config = tiny.lora_config(r=16, lora_alpha=32)
    return get_peft_model(tiny.load(MODEL, dtype), config, autocast_adapter_dtype=False)  # as TRL does under ZeRO-3


def tokenizer() -> Any:
    return transformers.AutoTokenizer.from_pretrained(MODEL)


def unsharded(folder: Path) -> None:
    numbers = itertools.count()

    def saver(callbacks: list[Any]) -> Any:
        trainer = tiny.trainer(
            lora_model(torch.float32), folder, callbacks, tokenizer(), max_steps=1, save_strategy="no"
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        return lambda: trainer.save_model(str(folder / str(next(numbers))))

    def read_and_hash() -> None:
        hashlib.sha256((folder / "0/adapter_model.safetensors").read_bytes())

    stock, ours, once = medians(saver([]), saver([ServableLoRA()]), read_and_hash, rounds=15)
    added = (ours - stock) * 1000
    limit = 1.5 * once * 1000 + 50
    show(
        "Unsharded save", f"{ours:.3f} s", f"{stock:.3f} s", f"{added:+.0f} ms, of {limit:.0f} allowed", added <= limit
    )


def zero3(folder: Path) -> None:
    command = [*systems.torchrun("train", 2), "-m", "benchmarks.zero3_save", folder]
    systems.finish(systems.start(command, folder / "log"), folder / "log")
    print(*re.findall(r"^\| .*\|$", (folder / "log").read_text(), re.MULTILINE), sep="\n")


def hook() -> None:
    run = functools.partial(subprocess.run, capture_output=True, text=True, check=True)
    logs = [run([sys.executable, "-X", "importtime", "-c", "pass"]).stderr for _ in range(21)]
    own, site = (
        statistics.median(int(re.findall(rf"(\d+) \| +{name}$", log, re.MULTILINE)[0]) for log in logs) / 1000
        for name in ("servable_lora_hook", "site")
    )
    show("The hook at Python's start", f"{own:.2f} ms", f"{site:.1f} ms for all of `site`", "of 2 ms allowed", own < 2)


if __name__ == "__main__":
    logging.getLogger("servable_lora").setLevel(logging.WARNING)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        unsharded(Path(scratch))  # first, since it downloads the model
        zero3(Path(scratch))
    hook()
