"""What a rebuild and a merge cost, as whole processes: python -m benchmarks.repairs"""

import itertools
import json
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import show, timed
from tests.support import systems

COMMAND = Path(sys.executable).with_name("servable-lora")
_numbers = itertools.count()


def fix(folder: Path, *words: object) -> tuple[float, int]:
    return timed(COMMAND, "fix", *words, "--out", folder / f"out-{next(_numbers)}")


def train(folder: Path, vocabularies: int) -> Path:
    folder.mkdir()
    command = [*systems.torchrun("train", 2), "-m", "benchmarks.zero3_checkpoint", folder, vocabularies]
    systems.finish(systems.start(command, folder / "log", HF_HUB_OFFLINE="0"), folder / "log")
    checkpoint = folder / "checkpoint"
    shutil.copytree(checkpoint, folder / "adapter", ignore=shutil.ignore_patterns("global_step*", "latest"))
    (checkpoint / "adapter_model.safetensors").unlink()
    return checkpoint


def size(folder: Path) -> str:
    return f"{sum(path.stat().st_size for path in folder.glob('*.safetensors')) / 1e6:.0f} MB"


def main(scratch: Path) -> None:
    checkpoint = train(folder := scratch / "usual", 1)
    larger = train(scratch / "larger", 12)
    script = checkpoint / "zero_to_fp32.py"  # which DeepSpeed puts there
    (ours, memory) = fix(folder, checkpoint)
    (theirs, their_memory) = timed(sys.executable, script, checkpoint, folder / "fp32")
    show("A rebuild", f"{ours:.1f} s", f"{theirs:.1f} s", f"{theirs / ours:.1f} times faster", 2 * ours <= theirs)
    share = memory / their_memory
    show("Its memory", f"{memory / 1e6:.0f} MB", f"{their_memory / 1e6:.0f} MB", f"{share:.2f} times", share <= 0.25)
    more = fix(folder, larger)[1]
    what = f"The same, with a base of {size(larger.parent / 'base')} in place of {size(folder / 'base')}"
    show(what, f"{more / 1e6:.0f} MB", f"{memory / 1e6:.0f} MB", f"{more / memory:.2f} times", more <= 1.1 * memory)

    base = Path(json.loads((checkpoint / "adapter_config.json").read_text())["base_model_name_or_path"])
    shard = max(path.stat().st_size for path in base.glob("*.safetensors"))
    extra = fix(folder, folder / "adapter", "--merge")[1] - timed(COMMAND, "--version")[1]
    show(
        "A merge's memory",
        f"{extra / 1e6:.0f} MB",
        f"{shard / 1e6:.0f} MB shard",
        f"{extra / shard:.2f} times",
        extra <= 2 * shard,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
