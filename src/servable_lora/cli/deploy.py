"""`servable-lora deploy`."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import click

from servable_lora.artifacts.report import Report
from servable_lora.cli import options
from servable_lora.cli.render import render, render_deployment
from servable_lora.cli.terminal import give_up_on_output, progress_bar, say, step_lines


@click.command()
@click.argument("word", metavar="[NAME=]PATH", type=options.PATH)
@options.servers
@click.option("--server-path", metavar="DIR", help="Where the servers see PATH, or with --copy-to that folder.")
@click.option("--copy-to", type=options.PATH, metavar="DIR", help="The folder for the copy that the servers read.")
@options.base
@options.engine_args
@options.chats
@options.require
@options.as_json
@options.timeout(600, "For each step on each server.")
@options.trust_remote_code
def deploy(word: str, as_json: bool, **arguments: Any) -> None:
    """Try an adapter on running servers, and then give it its name.

    On any failure, every server answers as it did before. Exits 0 only if NAME now means this adapter on every server,
    and otherwise as `verify` does. A key goes in VLLM_API_KEY, or in SGLANG_API_KEY and SGLANG_ADMIN_API_KEY.

    \b
    Examples:
      servable-lora deploy runs/pirate --to http://127.0.0.1:8000
    """
    from servable_lora.workflows import deploying, serving  # the other commands should start quickly

    engines: dict[str, Any] = options.take_engine_options(arguments)
    name, path = serving.split_name(word)
    with changing_servers() as on_step, progress_bar() as progress:
        report = deploying.deploy(path, name=name, progress=progress, on_step=on_step, **engines, **arguments)
    finish(report, as_json=as_json)


@contextlib.contextmanager
def changing_servers() -> Iterator[Callable[[str], None]]:
    """Yield a function that shows the steps. After an interrupt, say what has become of the servers."""
    try:
        with step_lines() as on_step:
            yield on_step
    except (KeyboardInterrupt, SystemExit) as error:
        if error.__context__ is None:
            say("Interrupted. Whatever the deployment had begun is undone.", always=True)
        else:
            say("Interrupted while it was being undone. Run the same command again to finish it.", always=True)
        raise


def finish(report: Report, *, as_json: bool, is_rollback: bool = False) -> None:
    """Print the report and exit. The status says what the servers have now, even if the report cannot be written."""
    try:
        render(report, as_json=as_json)
        if not as_json:
            render_deployment(report, is_rollback=is_rollback)
        sys.stdout.flush()
    except OSError as error:
        give_up_on_output()
        say(f"servable-lora: The report could not be written ({error.strerror}). The exit status holds.", always=True)
    sys.exit(report.exit_code())
