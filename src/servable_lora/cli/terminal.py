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


def say(text: str, *, always: bool = False) -> None:
    """Print a remark on standard error. Without `always`, it is printed only on a terminal."""
    if always or sys.stderr.isatty():
        click.echo(text, err=True)


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a function that shows how much of a file has been read.

    The bar appears only on a terminal, and only after the work has taken `QUIET_SECONDS`.
    """
    started = time.monotonic()
    bar: Progress | None = None

    def show(name: str, done: int, total: int) -> None:
        nonlocal bar
        if bar is None and time.monotonic() - started >= QUIET_SECONDS and sys.stderr.isatty():
            bar = stack.enter_context(_new_bar())
        if bar is not None:
            bar.update(bar.task_ids[0], description=printable(name), completed=done, total=total)

    with contextlib.ExitStack() as stack:
        yield show


def _new_bar() -> "Progress":
    from rich import progress
    from rich.console import Console

    columns = (progress.TextColumn("{task.description}", markup=False), progress.BarColumn(), progress.DownloadColumn())
    bar = progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar.add_task("")
    return bar
