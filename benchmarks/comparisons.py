"""What the comparisons of the rows and of the forward pass cost a run: python -m benchmarks.comparisons"""

import logging
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from peft import get_peft_model

from benchmarks.measure import show
from benchmarks.saves import MODEL, tokenizer
from servable_lora import ServableLoRA
from servable_lora.training.forward.worker import Worker, worker
from tests.support import chat_runs, saved, tiny

STEPS = 4
TEN_TIMES = {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 32, "num_key_value_heads": 8}
LAYERS_OF_TEN_TIMES = 26


class Timed(ServableLoRA):
    """Adds up how long training waits for the callback, and how long its steps take without that."""

    def __init__(self) -> None:
        super().__init__(probe=False)
        self.waited = 0.0
        self.steps: list[float] = []
        self.extra_memory = 0
        self._step_began = 0.0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        start = time.perf_counter()
        super().on_step_begin(*args, **kwargs)
        self._step_began = time.perf_counter()
        self.waited += self._step_began - start

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        before = reset_peak("self")
        start = time.perf_counter()
        self.steps.append(start - self._step_began)
        super().on_step_end(*args, **kwargs)
        self.waited += time.perf_counter() - start
        self.extra_memory = max(self.extra_memory, memory("self", "VmHWM") - before)


def memory(process: object, field: str) -> int:
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process}/status").read_text())[1]) * 1024


def reset_peak(process: object) -> int:
    Path(f"/proc/{process}/clear_refs").write_text("5")
    return memory(process, "VmRSS")


def train(base: Any, folder: Path) -> Timed:
    run = chat_runs.ChatRun(base, folder, Timed())
    model = get_peft_model(tiny.load(base), tiny.lora_config(r=16, lora_alpha=32))
    trainer = run.sft(model=model, max_steps=STEPS, learning_rate=1e-4, per_device_train_batch_size=2)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    trainer.save_model()
    training = saved.manifest(run.out)["training"]
    assert training["rows"]["result"] == training["forward_pass"]["result"] == "same"
    return run.callback


def measure(name: str, base: Any, folder: Path) -> None:
    train(chat_runs.save_base(folder / "tiny"), folder / "warm-up")  # so that the child has imported everything
    jobs = []
    run_job = Worker.run

    def watched(self: Worker, job: Any) -> Any:
        (child,) = psutil.Process(worker()._child.process.pid).children()
        before = reset_peak(child.pid)
        start = time.perf_counter()
        result = run_job(self, job)
        jobs.append((time.perf_counter() - start, memory(child.pid, "VmHWM") - before, before))
        return result

    Worker.run = watched
    callback = train(base, folder)

    step = statistics.median(callback.steps[:-1])  # the last one shares the cores with the child
    waited = callback.waited
    show(
        f"{name}: training waits",
        f"{waited:.2f} s",
        f"{step:.2f} s a step",
        f"{waited / step:.1f} steps",
        waited <= 3 * step,
    )
    seconds, child_memory, idle = jobs[0]
    show(f"{name}: beside training", f"{seconds:.1f} s", "", f"{len(jobs)} in the run", len(jobs) == 1)

    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(base))
    layer = 4 * sum(weight.numel() for weight in network.model.layers[0].parameters())
    sizes = f"{layer / 1e6:.0f} MB a layer, {4 * network.num_parameters() / 1e6:.0f} MB the model"
    for what, extra in [
        ("the trainer", callback.extra_memory),
        (f"the child, above {idle / 1e6:.0f} MB", child_memory),
    ]:
        show(f"{name}: memory of {what}", f"{extra / 1e6:.0f} MB", sizes, f"{extra / layer:.1f} layers", extra <= layer)


def save_ten_times(folder: Path) -> Path:
    config = transformers.AutoConfig.from_pretrained(MODEL, **TEN_TIMES, num_hidden_layers=LAYERS_OF_TEN_TIMES)
    config.initializer_range = 0.02
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


if __name__ == "__main__":
    logging.getLogger("servable_lora").setLevel(logging.WARNING)
    transformers.logging.disable_progress_bar()
    if len(sys.argv) == 1:  # each size gets a process of its own
        for size in ("135M", "1.3B"):
            subprocess.run([sys.executable, "-m", "benchmarks.comparisons", size], check=True)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            model = MODEL if sys.argv[1] == "135M" else save_ten_times(Path(scratch, "base"))
            measure(sys.argv[1], model, Path(scratch))
