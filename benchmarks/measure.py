"""What the benchmarks share."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable

# A process starts with its parent's peak memory as its own, so the command gets a small parent.
_PARENT = (
    "import resource, subprocess, sys, time; start = time.perf_counter();"
    "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
    "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def medians(*actions: Callable[[], object], rounds: int) -> list[float]:
    """The actions take turns, so that a busy moment of the machine falls on all of them."""
    times = [[seconds(action) for action in actions] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def show(what: str, ours: str, baseline: str, result: str, met: bool) -> None:
    print(f"| {what} | {ours} | {baseline} | {result} | {'met' if met else 'MISSED'} |", flush=True)


def timed(*command: object) -> tuple[float, int]:
    """One run's seconds, and its peak memory in bytes."""
    time, kibibytes = subprocess.check_output([sys.executable, "-S", "-c", _PARENT, *map(str, command)]).split()
    return float(time), int(kibibytes) * 1024


def run(*command: object) -> None:
    subprocess.run([str(word) for word in command], stdout=subprocess.DEVNULL, check=True)
