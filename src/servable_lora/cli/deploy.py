"""`servable-lora deploy`."""

import sys
from typing import Any

import click

from servable_lora.cli import options
from servable_lora.cli.render import render, render_deployment
from servable_lora.cli.terminal import progress_bar, say


@click.command()
@click.argument("word", metavar="[NAME=]PATH", type=options.PATH)
@click.option("--to", metavar="URL", multiple=True, required=True, help="A running server. Once for each replica.")
@click.option("--server-path", metavar="DIR", help="Where the servers see PATH, or with --copy-to that folder.")
@click.option("--copy-to", type=options.PATH, metavar="DIR", help="The folder for the copy that the servers read.")
@options.base
@options.engine_args
@options.chats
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
    try:
        with progress_bar() as progress:
            report = deploying.deploy(path, name=name, progress=progress, **engines, **arguments)
    except (KeyboardInterrupt, SystemExit) as error:
        if error.__context__ is None:
            say("Interrupted. Whatever the deployment had begun is undone.", always=True)
        else:
            say("Interrupted while it was being undone. Run the same command again to finish it.", always=True)
        raise
    render(report, as_json=as_json)
    if not as_json:
        render_deployment(report)
    sys.exit(report.exit_code())
