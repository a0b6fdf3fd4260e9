"""What it costs to know the base model by its weights: python -m benchmarks.fingerprint"""

import logging
import re
import tempfile
from pathlib import Path

import msgspec
import torch
import transformers
from datasets import Dataset

from benchmarks import shapes
from benchmarks.measure import seconds, show
from benchmarks.saves import lora_model
from benchmarks.verify import llama
from servable_lora import ServableLoRA, fix, verify
from servable_lora.artifacts import fingerprint
from servable_lora.artifacts.manifest import read_manifest, write_manifest
from servable_lora.training import live_base
from tests.support import tiny


def training(folder: Path) -> None:
    spent = []

    def timed(function):
        def wrapper(*args):
            results = []
            spent.append(seconds(lambda: results.append(function(*args))))
            return results[0]

        return wrapper

    for name in ("sample", "compare", "config_overrides"):
        setattr(live_base, name, timed(getattr(live_base, name)))
    trainer = tiny.trainer(lora_model(torch.float32), folder, [ServableLoRA(probe=False)], max_steps=20, save_steps=20)
    rows = torch.randint(3, 40_000, (40, 64)).tolist()
    trainer.train_dataset = Dataset.from_dict({"input_ids": rows, "labels": rows})
    trainer.remove_callback(transformers.PrinterCallback)
    whole = seconds(trainer.train)
    assert read_manifest(folder / "checkpoint-20").base_weights.compared == 272
    share = sum(spent) / whole
    show("The fingerprint in a run of 20 steps", f"{sum(spent):.3f} s", f"{whole:.1f} s", f"{share:.2%}", share < 0.01)


def bytes_read(adapter: Path) -> int:
    def so_far() -> int:
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])

    before = so_far()
    (report,) = verify(adapter).adapters
    assert report.verdict == "servable"
    assert ("base weights" in report.checks.compared) == bool(read_manifest(adapter).fingerprint)
    return so_far() - before


def verification(folder: Path) -> None:
    fix(llama(folder, 1), out=(adapter := folder / "with-manifest"))
    without = bytes_read(adapter)
    zeros = bytes(4 * fingerprint.VALUES)
    samples = {f"{layer}.weight": zeros for layer in shapes.llama_layers(shapes.LLAMA_70B)}
    write_manifest(adapter, msgspec.structs.replace(read_manifest(adapter), fingerprint=samples))
    more = (bytes_read(adapter) - without) / 1e6
    show("What `verify` reads for it, on Llama 70B's shapes", f"{more:.2f} MB", "", "of 2 MB allowed", more < 2)


if __name__ == "__main__":
    logging.getLogger("servable_lora").setLevel(logging.WARNING)
    transformers.logging.disable_progress_bar()
    for measure in (training, verification):
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch))
