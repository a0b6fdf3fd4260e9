"""A mid-training `save_model` on two ZeRO-3 ranks, with and without the callback. `saves.py` launches it."""

import contextlib
import dataclasses
import functools
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
import torch.distributed as dist
import transformers

from benchmarks.measure import seconds, show
from benchmarks.saves import SIZES, lora_model, tokenizer
from servable_lora import ServableLoRA, verify
from servable_lora.training.sharding import buckets
from tests.support import cpu_ranks, modes, tiny
from tests.support.scenarios import rank

SMALL_BUCKET = 1 << 20  # a tenth of the smallest adapter
LARGEST = list(SIZES)[-1]


def peak_bytes(action: Callable[[], object]) -> int:
    """The most that torch has allocated at once. On a rank that writes nothing, all of it would be on the device."""
    with torch.profiler.profile(profile_memory=True) as profile:
        action()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def loopback_bytes() -> int:
    dist.barrier()
    sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    dist.barrier()
    return sent


@dataclasses.dataclass
class Saves(transformers.TrainerCallback):
    """Saves several times after the only step."""

    folder: Path
    rounds: int
    trainer: Any = None
    times: list[float] = dataclasses.field(default_factory=list)
    moved_bytes: int = 0
    peaks: list[int] = dataclasses.field(default_factory=lambda: [0, 0])
    """Each rank's peak memory in a save."""

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        wait_for_children()
        for number in range(self.rounds):
            save = functools.partial(self.trainer.save_model, str(self.folder / str(number)))
            before = loopback_bytes()
            self.times.append(seconds(save))
            self.moved_bytes = loopback_bytes() - before
        with mock.patch.object(buckets, "BUCKET_BYTES", SMALL_BUCKET):
            dist.all_gather_object(self.peaks, peak_bytes(save))
        raise MeasuredError

    @property
    def weights(self) -> Path:
        return self.folder / "0/adapter_model.safetensors"

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)


class MeasuredError(Exception):
    """Ends the run, whose last work is not a save's."""


def wait_for_children() -> None:
    """The callback's child process imports torch during the first steps. By a run's first save, it is idle."""
    for child in psutil.Process().children(recursive=True):
        while child.cpu_percent(0.5) > 10:
            pass


def measure(base: Path, lora_rank: int, saves: Saves, callbacks: list[Any]) -> Saves:
    zero = {"stage3_param_persistence_threshold": "auto"}
    settings = modes.settings("zero3", saves.folder, zero=zero, max_steps=1, save_strategy="no", learning_rate=1e-4)
    args = transformers.TrainingArguments(**settings)
    model = lora_model(torch.bfloat16, base, lora_rank)
    saves.trainer = transformers.Trainer(
        model, args, train_dataset=tiny.token_rows(), processing_class=tokenizer(), callbacks=[*callbacks, saves]
    )
    with contextlib.suppress(MeasuredError):
        saves.trainer.train()
    saves.trainer = None
    return saves


def report(size: str, stock: Saves, ours: Saves) -> None:
    assert stock.weights.read_bytes() == ours.weights.read_bytes()
    assert verify(ours.weights).verdict == "servable"
    adapter_bytes = ours.weights.stat().st_size
    faster = stock.seconds / ours.seconds
    what = f"{size}: a ZeRO-3 save of {adapter_bytes / 1e6:.1f} MB"
    show(
        what,
        f"{ours.seconds:.3f} s",
        f"{stock.seconds:.2f} s",
        f"{faster:.1f} times faster",
        faster >= 40 or size != LARGEST,
    )

    first = ours.times[0] / ours.seconds
    show("The first one", f"{ours.times[0]:.3f} s", f"{ours.seconds:.3f} s", f"{first:.2f} times", first <= 1.5)
    moved = ours.moved_bytes / adapter_bytes
    amounts = [f"{saves.moved_bytes / 1e6:.1f} MB" for saves in (ours, stock)]
    show("Bytes moved", *amounts, f"{moved:.2f} times the adapter", moved <= 1.05)
    memory = ours.peaks[1] / SMALL_BUCKET
    amounts = [f"{saves.peaks[1] / 1e6:.1f} MB" for saves in (ours, stock)]
    show("Extra memory", *amounts, f"{memory:.2f} times a 1 MiB bucket", memory <= 1)


def main(size: str, base: Path, folder: Path) -> None:
    cpu_ranks.allow_deepspeed()
    stock = measure(base, 16, Saves(folder / "stock", rounds=3), [])
    ours = measure(base, 16, Saves(folder / "ours", rounds=9), [ServableLoRA()])
    if rank() == 0:
        report(size, stock, ours)

    if size == LARGEST:  # rank 4 gives an adapter of the size that the smallest model's has
        small = measure(base, 4, Saves(folder / "small", rounds=9), [ServableLoRA()])
        if rank() == 0:
            what = f"{size}: a ZeRO-3 save of {small.weights.stat().st_size / 1e6:.1f} MB"
            show(what, f"{small.seconds:.3f} s", "", "compare with the smallest model", True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
