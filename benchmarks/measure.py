"""What the benchmarks share."""

import os
import statistics
import subprocess
import time
from collections.abc import Callable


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
    """One run's seconds and peak memory."""
    start = time.perf_counter()
    peak = run(*command)
    return time.perf_counter() - start, peak


def run(*command: object) -> int:
    """Run a command that must succeed, and give its peak memory in bytes."""
    process = subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0, command
    return usage.ru_maxrss * 1024
