"""The machine's NVIDIA GPUs, and which of them an engine may have."""

import csv
import os
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from servable_lora.engines.launcher import GpuChoice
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
    """Return the machine's GPUs. It asks `nvidia-smi`, which unlike CUDA takes no memory on them."""
    command = ["nvidia-smi", f"--query-gpu={QUERY}", "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
        return parse(done.stdout)
    except (OSError, subprocess.SubprocessError):
        return []


def parse(table: str) -> list[Gpu]:
    gpus = []
    for row in csv.reader(table.splitlines(), skipinitialspace=True):
        if len(row) != len(QUERY.split(",")) or not row[0].isdecimal():
            continue
        number, uuid, name, total, free, capability, driver = row
        gpus.append(Gpu(int(number), uuid, name, _bytes(total), _bytes(free), _capability(capability), driver))
    return gpus


def _bytes(mebibytes: str) -> int:
    if not mebibytes.isdecimal():  # "[N/A]" under MIG
        return 0
    return int(mebibytes) << 20


def _capability(text: str) -> tuple[int, int]:
    major, _, minor = text.partition(".")
    if not minor.isdecimal():
        return 0, 0
    return int(major), int(minor)


def visible(gpus: Sequence[Gpu]) -> list[Gpu]:
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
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
    """Choose the fewest GPUs that hold `weights` bytes, and the smallest share of their memory that is enough.

    Each also needs the `lora` bytes, of which tensor parallelism splits only the smaller part. `heads` are the numbers
    of attention heads and of key-value heads, which must be split evenly.

    While training runs, its peak is still to come, so only GPUs that are idle, or that the user has `named`, will do.
    """
    if named is None:
        allowed = visible(gpus)
        if only_idle:
            allowed = [gpu for gpu in allowed if gpu.total - gpu.free < GIB]
    else:
        allowed = [gpu for gpu in gpus if gpu.number in named]
    allowed = [gpu for gpu in allowed if gpu.total]
    allowed.sort(key=lambda gpu: -gpu.free)

    for gpu_count in _counts_to_try(heads, count, named):
        chosen = allowed[:gpu_count]
        if len(chosen) < gpu_count:
            continue

        if share:
            wanted = share
            margin = 0
        else:
            bytes_per_gpu = 1.1 * weights / gpu_count + lora + OVERHEAD
            wanted = bytes_per_gpu / min(gpu.total for gpu in chosen)
            margin = MARGIN
        if all(wanted * gpu.total <= gpu.free - margin for gpu in chosen):
            numbers = sorted(gpu.number for gpu in chosen)
            return GpuChoice(tuple(numbers), round(wanted, 3))

    raise _no_room(1.1 * weights + lora + OVERHEAD, allowed)


def _counts_to_try(heads: Sequence[int], count: int | None, named: Sequence[int] | None) -> list[int]:
    """Return the numbers of GPUs to try, in order. Of `named` GPUs, as many are used as the heads allow."""
    if count:
        return [count]
    if named:
        possible = [gpu_count for gpu_count in range(1, len(named) + 1) if _splits(heads, gpu_count)]
        return possible[-1:]
    return [gpu_count for gpu_count in (1, 2, 4, 8) if _splits(heads, gpu_count)]


def _no_room(needed: float, allowed: Sequence[Gpu]) -> NoRoomError:
    if allowed:
        free = ", ".join(f"{gpu.free / GIB:.0f}" for gpu in allowed)
        available = f"the available GPUs have {free} GiB free"
    else:
        available = "no GPU is free"
    return NoRoomError(
        f"The model needs about {needed / GIB:.0f} GiB, and {available}.",
        "Free a GPU, name some with --devices, or use --smoke loader, which needs none.",
    )


def _splits(heads: Sequence[int], gpu_count: int) -> bool:
    """Whether the heads split evenly over the GPUs. If there are fewer key-value heads than GPUs, they are copied."""
    for position, head_count in enumerate(heads):
        if head_count % gpu_count == 0:
            continue
        is_key_value = position > 0
        if not is_key_value or gpu_count % head_count != 0:
            return False
    return True
