"""What the callback costs, or saves: python -m benchmarks.saves [SIZE...]"""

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
_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SIZES = {"135M": (576, 1536, 30, 9, 3), "360M": (960, 2560, 32, 15, 5), "1.7B": (2048, 8192, 24, 32, 32)}
"""SmolLM2's."""


def lora_model(dtype: torch.dtype, base: Any = MODEL, rank: int = 16) -> Any:
    transformers.set_seed(0)
    config = tiny.lora_config(r=rank, lora_alpha=2 * rank)
    return get_peft_model(tiny.load(base, dtype), config, autocast_adapter_dtype=False)  # as TRL does under ZeRO-3


def save_random_base(size: str, folder: Path) -> Path:
    config = transformers.AutoConfig.from_pretrained(MODEL, **dict(zip(_FIELDS, SIZES[size], strict=True)))
    config.initializer_range = 0.02
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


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


def zero3(size: str, folder: Path) -> None:
    base = save_random_base(size, folder / "base")
    command = [*systems.torchrun("train", 2), "-m", "benchmarks.zero3_save", size, base, folder]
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
    for size in sys.argv[1:] or SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            zero3(size, Path(scratch))
    hook()
