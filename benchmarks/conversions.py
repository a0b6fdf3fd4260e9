"""`servable-lora fix` on a large adapter, as a whole process: python -m benchmarks.conversions"""

import json
import os
import shutil
import statistics
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import shapes
from benchmarks.measure import seconds, show, timed
from benchmarks.verify import COMMAND, llama


def wrong_names(folder: Path) -> Path:
    layers = shapes.llama_layers(shapes.LLAMA_70B)
    base = shapes.save_base(folder / "base", shapes.LLAMA_70B, layers)
    return shapes.save_adapter(folder / "adapter", base, {f"_orig_mod.{name}": layers[name] for name in layers}, 64)


def scales(folder: Path) -> Path:
    config = llama(folder, 64) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"alpha_pattern": {"q_proj": 128, "up_proj": 32}}))
    return config.parent


def copy_to_disk(source: Path, copy: Path) -> None:
    with shutil.copyfile(source, copy).open("rb") as file:
        os.fsync(file.fileno())


def measure(what: str, adapter: Path) -> None:
    weights = adapter / "adapter_model.safetensors"
    out = adapter.with_name("out")
    rounds = []
    os.sync()
    for _ in range(3):
        ours, peak = timed(COMMAND, "fix", adapter, "--vllm", "0.31", "--out", out)
        assert json.loads((out / "servable_manifest.json").read_text())["repairs"]
        copy = seconds(partial(copy_to_disk, weights, out / "copy"))
        shutil.rmtree(out)
        rounds.append((ours, peak / 1e6, copy))
    ours, peak, copy = map(statistics.median, zip(*rounds, strict=True))
    show(
        what, f"{ours:.2f} s", f"{copy:.2f} s to copy the file to disk", f"{ours / copy:.2f} times", ours <= 1.3 * copy
    )
    show("Its peak memory", f"{peak:.0f} MB", "", "of 200 MB allowed", peak < 200)


if __name__ == "__main__":
    for what, build in [("Renaming 1.66 GB", wrong_names), ("Folding scales into 1.66 GB", scales)]:
        with tempfile.TemporaryDirectory() as scratch:
            measure(what, build(Path(scratch)))
