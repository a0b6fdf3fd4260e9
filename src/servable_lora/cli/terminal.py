"""What the commands share in their output: remarks, progress and JSON."""

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import click

from servable_lora.text import printable

if TYPE_CHECKING:
    from rich.progress import Progress

QUIET_SECONDS = 0.5
LINE_SECONDS = 15
STEP_SECONDS = 10
JSON_PRINTED = "servable_lora.json_printed"


def say(text: str, *, always: bool = False) -> None:
    """Print a remark on standard error. Without `always`, it is printed only on a terminal."""
    if always or sys.stderr.isatty():
        try:
            click.echo(text, err=True)
        except OSError:  # a remark is no reason to stop the work
            give_up_on_output()


def give_up_on_output() -> None:
    """Drop what cannot be written. Python's last flush would fail on it again, and change the exit status."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def print_json(content: object) -> None:
    click.get_current_context().meta[JSON_PRINTED] = True
    print(json.dumps(content, indent=2), flush=True)


@contextlib.contextmanager
def step_lines(*, silent: bool = False) -> Iterator[Callable[[str], None]]:
    """Yield a function that is told what is being done.

    The latest of that is printed at even intervals, also into a log, and also while a request keeps us waiting.
    """
    started = time.monotonic()
    interval = STEP_SECONDS / 4 if sys.stderr.isatty() else STEP_SECONDS
    has_ended = threading.Event()
    latest = "Checking the adapter and the servers"

    def note(doing: str) -> None:
        nonlocal latest
        latest = doing

    def print_lines() -> None:
        while not has_ended.wait(interval):
            say(f"{time.monotonic() - started:4.0f} s  {printable(latest)}", always=True)

    if not silent:
        threading.Thread(target=print_lines, daemon=True).start()
    try:
        yield note
    finally:
        has_ended.set()


@contextlib.contextmanager
def progress_bar(*, in_bytes: bool = True, also_in_logs: bool = False) -> Iterator[Callable[[str, int, int], None]]:
    """Yield a function that shows how much of a file has been read, or of other work is done.

    The bar appears only on a terminal, and only after the work has taken `QUIET_SECONDS`. A total of 0 stands for a
    long step whose end is not known, which is shown at once. With `also_in_logs`, captured output gets a line
    every `LINE_SECONDS` at most.
    """
    started = time.monotonic()
    last_line = started
    bar: Progress | None = None

    def show(name: str, done: int, total: int) -> None:
        nonlocal bar, last_line
        is_long = total == 0 or time.monotonic() - started >= QUIET_SECONDS
        if bar is None and is_long and sys.stderr.isatty():
            bar = stack.enter_context(_new_bar(in_bytes))
        if bar is not None:
            bar.update(bar.task_ids[0], description=printable(name), completed=done, total=total or 1)
        elif also_in_logs and time.monotonic() - last_line >= LINE_SECONDS:
            last_line = time.monotonic()
            say(f"{printable(name)}: {done / (total or 1):.0%}", always=True)

    with contextlib.ExitStack() as stack:
        yield show


def _new_bar(in_bytes: bool) -> "Progress":
    from rich import progress
    from rich.console import Console

    amount = progress.DownloadColumn() if in_bytes else progress.TimeElapsedColumn()
    columns = (progress.TextColumn("{task.description}", markup=False), progress.BarColumn(), amount)
    bar = progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar.add_task("")
    return bar
