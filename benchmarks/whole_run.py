"""What the callback adds to a whole run, from `train()` to the final save: python -m benchmarks.whole_run [BATCH]

Two long runs differ by more than 1% even without the callback. So the steps in the middle, in which it does next to
nothing, are taken out of the comparison, and only its own time in them counts. The rest is compared with a short
stock run.
"""

import logging
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import transformers
from peft import get_peft_model

from benchmarks.measure import seconds, show
from benchmarks.saves import MODEL
from servable_lora import ServableLoRA
from tests.support import chat_runs, saved, tiny

STEPS = 200
FIRST_STEPS = 20
"""By then, both comparisons have ended."""


class Timed(ServableLoRA):
    def __init__(self) -> None:
        super().__init__()
        self.step_ends: list[float] = []
        self.own_seconds: list[float] = []
        """Of each step."""

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.own_seconds.append(seconds(lambda: ServableLoRA.on_step_begin(self, *args, **kwargs)))

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.own_seconds[-1] += seconds(lambda: ServableLoRA.on_optimizer_step(self, *args, **kwargs))

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.own_seconds[-1] += seconds(lambda: ServableLoRA.on_step_end(self, *args, **kwargs))
        self.step_ends.append(time.perf_counter())


def run(folder: Path, callback: Timed | None, steps: int, batch: int) -> float:
    chats = chat_runs.ChatRun(MODEL, folder, callback)
    model = get_peft_model(tiny.load(MODEL), tiny.lora_config(r=16, lora_alpha=32))
    trainer = chats.sft(
        model=model,
        max_steps=steps,
        learning_rate=1e-4,
        per_device_train_batch_size=batch,
        save_strategy="steps",
        save_steps=500,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return seconds(trainer.train) + seconds(trainer.save_model)


def main(folder: Path, batch: int) -> None:
    run(folder / "warm-up", None, 1, batch)
    stock = run(folder / "stock", None, FIRST_STEPS, batch)
    callback = Timed()
    whole = run(folder / "ours", callback, STEPS, batch)
    training = saved.manifest(folder / "ours/out")["training"]
    assert training["rows"]["result"] == training["forward_pass"]["result"] == "same"

    middle = callback.step_ends[-1] - callback.step_ends[FIRST_STEPS - 1]
    own_in_middle = sum(callback.own_seconds[FIRST_STEPS:])
    added = whole - middle + own_in_middle - stock
    share = added / (whole - added)
    what = f"{STEPS} steps with a batch of {batch}"
    show(what, f"{added:.1f} s more", f"{whole - added:.0f} s", f"{share:.1%}", share <= 0.01)
    show("In each later step", f"{own_in_middle / (STEPS - FIRST_STEPS) * 1000:.2f} ms", "", "", True)


if __name__ == "__main__":
    logging.getLogger("servable_lora").setLevel(logging.WARNING)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), int(sys.argv[1]) if len(sys.argv) > 1 else 2)
