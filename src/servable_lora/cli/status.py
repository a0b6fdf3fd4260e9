"""`servable-lora status`."""

import sys

import click

from servable_lora.cli import options
from servable_lora.cli.render import render_status
from servable_lora.cli.terminal import print_json, say
from servable_lora.text import printable


@click.command()
@click.argument("url")
@options.adapters
@options.as_json
@options.timeout(10, "For the server's answers.")
def status(url: str, adapters: str | None, as_json: bool, timeout: float) -> None:
    """Show which run and hash each of a server's names serves, and since when.

    The server computes nothing for this. A key goes in VLLM_API_KEY or SGLANG_API_KEY. Exits 3 if it does not answer.

    \b
    Examples:
      servable-lora status http://127.0.0.1:8000
    """
    from servable_lora.workflows import server_status  # the other commands should start quickly

    found = server_status.status(url, adapters=adapters, timeout=timeout)
    if as_json:
        print_json(found.to_dict())
    elif found.error:
        say(f"servable-lora: {printable(found.error)}", always=True)
    else:
        render_status(found)
    sys.exit(3 if found.error else 0)
