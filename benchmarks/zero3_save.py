"""A mid-training `save_model` on two ZeRO-3 ranks, with and without the callback. `saves.py` launches it."""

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
from benchmarks.saves import STEPS, lora_model, tokenizer
from servable_lora import ServableLoRA, verify
from servable_lora.training.sharding import buckets
from tests.support import cpu_ranks, modes, tiny
from tests.support.scenarios import rank

SMALL_BUCKET = 1 << 20  # a tenth of this adapter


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


def measure(folder: Path, callbacks: list[Any]) -> tuple[list[float], float, int]:
    """The time of each save, the bytes that one moves, and rank 1's peak memory in one."""
    times = []
    moved = []
    peaks = [0, 0]

    class Saves(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            save = functools.partial(trainer.save_model, str(folder / f"step-{state.global_step}"))
            before = loopback_bytes()
            times.append(seconds(save))
            moved.append(loopback_bytes() - before)
            if state.global_step == STEPS:
                with mock.patch.object(buckets, "BUCKET_BYTES", SMALL_BUCKET):
                    dist.all_gather_object(peaks, peak_bytes(save))

    zero = {"stage3_param_persistence_threshold": "auto"}
    settings = modes.settings("zero3", folder, zero=zero, max_steps=STEPS, save_strategy="no", learning_rate=1e-4)
    args = transformers.TrainingArguments(**settings)
    trainer = transformers.Trainer(
        lora_model(torch.bfloat16),
        args,
        train_dataset=tiny.token_rows(),
        processing_class=tokenizer(),
        callbacks=[*callbacks, Saves()],
    )
    trainer.train()
    return times, statistics.median(moved), peaks[1]


def main(folder: Path) -> None:
    cpu_ranks.allow_deepspeed()
    stock_times, stock_moved, stock_peak = measure(folder / "stock", [])
    times, moved, peak = measure(folder / "ours", [ServableLoRA()])
    if rank() == 0:
        weights = [folder / name / f"step-{STEPS}/adapter_model.safetensors" for name in ("stock", "ours")]
        assert weights[0].read_bytes() == weights[1].read_bytes()
        assert verify(weights[1]).verdict == "servable"
        ours = statistics.median(times)
        stock = statistics.median(stock_times)
        size = weights[1].stat().st_size
        show("ZeRO-3 save", f"{ours:.3f} s", f"{stock:.2f} s", f"{stock / ours:.1f} times faster", stock >= 25 * ours)
        show(
            "The first one",
            f"{times[0]:.3f} s",
            f"{ours:.3f} s",
            f"{times[0] / ours:.2f} times",
            times[0] <= 1.5 * ours,
        )
        share = f"{moved / size:.2f} times the adapter"
        show("Bytes moved", f"{moved / 1e6:.1f} MB", f"{stock_moved / 1e6:.0f} MB", share, moved <= 1.05 * size)
        share = f"{peak / SMALL_BUCKET:.2f} times a 1 MiB bucket"
        show("Extra memory", f"{peak / 1e6:.1f} MB", f"{stock_peak / 1e6:.0f} MB", share, peak <= SMALL_BUCKET)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
