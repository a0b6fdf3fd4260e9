"""What the commands share on standard error: remarks and progress."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import click

from servable_lora.text import printable

if TYPE_CHECKING:
    from rich.progress import Progress

QUIET_SECONDS = 0.5
LINE_SECONDS = 15


def say(text: str, *, always: bool = False) -> None:
    """Print a remark on standard error. Without `always`, it is printed only on a terminal."""
    if always or sys.stderr.isatty():
        click.echo(text, err=True)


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
