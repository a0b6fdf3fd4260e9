"""The machine's NVIDIA GPUs, and which of them an engine may have."""

import csv
import math
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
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
    """As `nvidia-smi` counts, by the place on the PCI bus."""
    uuid: str
    name: str
    total: int
    free: int
    capability: tuple[int, int]
    driver: str

    @property
    def is_idle(self) -> bool:
        return self.total - self.free < GIB


def find() -> list[Gpu]:
    """Return the machine's GPUs in CUDA's order. It asks `nvidia-smi`, which takes no memory on them."""
    command = ["nvidia-smi", f"--query-gpu={QUERY}", "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return in_cuda_order(parse(done.stdout))


def in_cuda_order(gpus: list[Gpu]) -> list[Gpu]:
    """CUDA puts the fastest GPU first, so on a machine with several kinds its numbers are not `nvidia-smi`'s."""
    are_alike = len({gpu.name for gpu in gpus}) <= 1
    if are_alike or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return gpus

    uuids = _ask_the_driver()
    if sorted(uuids) == sorted(gpu.uuid for gpu in gpus):
        return sorted(gpus, key=lambda gpu: uuids.index(gpu.uuid))
    return sorted(gpus, key=lambda gpu: gpu.capability, reverse=True)


def _ask_the_driver() -> list[str]:
    command = [sys.executable, "-I", "-S", str(Path(__file__).parent / "scripts/cuda_order.py")]
    variables = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60, env=variables).stdout.split()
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


def visible_names() -> list[str] | None:
    """Return the entries of CUDA_VISIBLE_DEVICES, or None if it is not set."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return None
    return [name.strip() for name in setting.split(",") if name.strip()]


def visible(gpus: Sequence[Gpu]) -> list[Gpu]:
    """Return the GPUs that CUDA shows to this process, as it numbers them. It stops at an entry that names none."""
    names = visible_names()
    if names is None:
        return list(gpus)

    shown = []
    for name in names:
        matching = [gpu for number, gpu in enumerate(gpus) if name == str(number) or gpu.uuid.startswith(name)]
        if len(matching) != 1:
            break
        shown += matching
    return shown


def with_numbers(gpus: Sequence[Gpu], numbers: Sequence[int]) -> list[Gpu]:
    """Return the GPUs that are `cuda:N` in this process.

    A number past those in CUDA_VISIBLE_DEVICES counts among all of the machine's, as for a GPU that is hidden from
    training in order to be free for this.
    """
    shown = visible(gpus)
    listed = len(visible_names() or ())
    named: list[Gpu] = []
    for number in numbers:
        among = shown if number < listed else gpus
        named += among[number : number + 1]
    return list(dict.fromkeys(named))


def choose(
    gpus: Sequence[Gpu],
    weights: float,
    *,
    lora: int = 0,
    offloaded: float = 0,
    heads: Sequence[int] = (),
    count: int | None = None,
    use_all: bool = False,
    share: float | None = None,
    even: bool = False,
) -> GpuChoice:
    """Choose the fewest GPUs that hold `weights` bytes, and the smallest share of their memory that is enough.

    Args:
        gpus: Those that may be used.
        weights: The bytes of the model.
        lora: The bytes that each GPU needs for adapters, of which tensor parallelism splits only the smaller part.
        offloaded: The bytes of the model that each GPU leaves in main memory.
        heads: The numbers of attention heads and of key-value heads, which must be split evenly.
        count: The number of GPUs, if the server's flags set it.
        use_all: The user has named the GPUs, so as many are used as the heads allow.
        share: The user's choice of the share.
        even: Whether the GPUs must have nearly the same free memory.
    """
    freest_first = sorted((gpu for gpu in gpus if gpu.total), key=lambda gpu: -gpu.free)

    were_uneven = False
    for gpu_count in _counts_to_try(heads, count, len(gpus) if use_all else None):
        bytes_per_gpu = max(1.1 * weights / gpu_count - offloaded, 0) + lora + OVERHEAD
        for start in range(len(freest_first) - gpu_count + 1):
            chosen = freest_first[start : start + gpu_count]
            choice = _if_room(chosen, bytes_per_gpu, share)
            if choice and (not even or _are_even(chosen)):
                return choice
            were_uneven = were_uneven or choice is not None

    raise _no_room(1.1 * weights + lora + OVERHEAD, freest_first, were_uneven=were_uneven)


def allowed(gpus: Sequence[Gpu], named: Sequence[int] | None = None, *, only_idle: bool = False) -> list[Gpu]:
    """Return the GPUs that an engine may have.

    While training runs, its peak is still to come, so only GPUs that are idle, or that the user has `named`, will do.
    """
    if named is None:
        return [gpu for gpu in visible(gpus) if gpu.is_idle or not only_idle]

    chosen = with_numbers(gpus, named)
    for gpu in chosen:
        may_be_a_mistake = gpu.number not in named and not gpu.is_idle
        if only_idle and may_be_a_mistake:
            raise NoRoomError(
                f"devices counts as CUDA does, and so names the GPU that nvidia-smi calls {gpu.number}. It is in use.",
                "Name an idle GPU by its number in this process, as in cuda:N.",
            )
    return chosen


def _if_room(chosen: Sequence[Gpu], bytes_per_gpu: float, share: float | None) -> GpuChoice | None:
    margin = 0 if share else MARGIN
    smallest = min(gpu.total for gpu in chosen)
    wanted = share or bytes_per_gpu / smallest
    if any(wanted * gpu.total > gpu.free - margin for gpu in chosen):
        return None

    share_of_free = wanted * smallest / min(gpu.free for gpu in chosen)
    numbers = sorted(gpu.number for gpu in chosen)
    return GpuChoice(tuple(numbers), round(wanted, 3), min(math.ceil(1000 * share_of_free) / 1000, 0.99))


def _are_even(chosen: Sequence[Gpu]) -> bool:
    """The engine compares what is free after CUDA has taken its part, which is at most `MARGIN`."""
    free = [gpu.free - MARGIN for gpu in chosen]
    return len(chosen) == 1 or min(free) >= 0.9 * max(free)


def _counts_to_try(heads: Sequence[int], count: int | None, named: int | None) -> list[int]:
    """Return the numbers of GPUs to try, in order. Of so many `named` GPUs, as many are used as the heads allow."""
    if count:
        return [count]
    if named:
        possible = [gpu_count for gpu_count in range(1, named + 1) if _splits(heads, gpu_count)]
        return possible[-1:]
    return [gpu_count for gpu_count in (1, 2, 4, 8) if _splits(heads, gpu_count)]


def _no_room(needed: float, gpus: Sequence[Gpu], *, were_uneven: bool) -> NoRoomError:
    if gpus:
        free = ", ".join(f"{gpu.free / GIB:.0f}" for gpu in gpus)
        available = f"the available GPUs have {free} GiB free"
    else:
        available = "no GPU is free"
    if were_uneven:
        available += ". This engine splits a model only between GPUs whose free memory is within 10%"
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
