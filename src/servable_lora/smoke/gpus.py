"""The machine's NVIDIA GPUs, and which of them an engine may have."""

import csv
import os
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from servable_lora.engines.protocol import GpuChoice
from servable_lora.errors import NotRunError

GIB = 1 << 30
OVERHEAD = 3 * GIB  # on each GPU, for CUDA, activations and a small KV cache
MARGIN = GIB  # left free
QUERY = "index,uuid,name,memory.total,memory.free,compute_cap,driver_version"


class NoRoomError(NotRunError):
    """No set of GPUs that we may use has room for the model."""


class Gpu(NamedTuple):
    number: int
    uuid: str
    name: str
    total: int
    free: int
    capability: tuple[int, int]
    driver: str


def find() -> list[Gpu]:
    """From `nvidia-smi`, which unlike CUDA takes no memory on them."""
    command = ["nvidia-smi", f"--query-gpu={QUERY}", "--format=csv,noheader,nounits"]
    try:
        return parse(subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout)
    except (OSError, subprocess.SubprocessError):
        return []


def parse(table: str) -> list[Gpu]:
    gpus = []
    for row in csv.reader(table.splitlines(), skipinitialspace=True):
        if len(row) == len(QUERY.split(",")) and row[0].isdecimal():
            total, free = (int(mib) << 20 if mib.isdecimal() else 0 for mib in row[3:5])  # "[N/A]" under MIG
            major, _, minor = row[5].partition(".")
            capability = (int(major), int(minor)) if minor.isdecimal() else (0, 0)
            gpus.append(Gpu(int(row[0]), row[1], row[2], total, free, capability, row[6]))
    return gpus


def visible(gpus: Sequence[Gpu]) -> list[Gpu]:
    if (setting := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(gpus)
    names = [name.strip() for name in setting.split(",") if name.strip()]
    return [gpu for gpu in gpus if str(gpu.number) in names or gpu.uuid.startswith(tuple(names))]


def choose(
    gpus: Sequence[Gpu],
    weights: float,
    *,
    lora: int = 0,
    heads: Sequence[int] = (),
    count: int | None = None,
    named: Sequence[int] | None = None,
    share: float | None = None,
    only_idle: bool = False,
) -> GpuChoice:
    """The fewest GPUs that hold `weights` bytes, and no more of each than that takes.

    Each also needs the `lora` bytes, of which tensor parallelism splits only the smaller part. `heads` are the numbers
    of attention heads and of key-value heads, which must be split evenly.

    While training runs, its peak is still to come, so only GPUs that are idle, or that the user has `named`, will do.
    """
    if named is None:
        allowed = [gpu for gpu in visible(gpus) if not only_idle or gpu.total - gpu.free < GIB]
    else:
        allowed = [gpu for gpu in gpus if gpu.number in named]
    allowed = sorted((gpu for gpu in allowed if gpu.total), key=lambda gpu: -gpu.free)
    even = [number for number in range(1, len(named or range(8)) + 1) if _splits(heads, number)]
    for number in [count] if count else even[-1:] if named else [number for number in even if number in (1, 2, 4, 8)]:
        if len(chosen := allowed[:number]) < number:
            continue
        wanted = share or (1.1 * weights / number + lora + OVERHEAD) / min(gpu.total for gpu in chosen)
        if all(wanted * gpu.total <= gpu.free - (0 if share else MARGIN) for gpu in chosen):
            return GpuChoice(tuple(sorted(gpu.number for gpu in chosen)), round(wanted, 3))
    free = ", ".join(f"{gpu.free / GIB:.0f}" for gpu in allowed)
    raise NoRoomError(
        f"The model needs about {(1.1 * weights + lora + OVERHEAD) / GIB:.0f} GiB, and "
        + (f"the available GPUs have {free} GiB free." if allowed else "no GPU is free."),
        "Free a GPU, name some with --devices, or use --smoke loader, which needs none.",
    )


def _splits(heads: Sequence[int], number: int) -> bool:
    """Where there are fewer key-value heads than GPUs, they are copied."""
    return all(count % number == 0 or (place > 0 and number % count == 0) for place, count in enumerate(heads))
