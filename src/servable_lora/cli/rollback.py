"""`servable-lora rollback`."""

from typing import Any

import click

from servable_lora.cli import options
from servable_lora.cli.deploy import changing_servers, finish


@click.command()
@click.argument("name")
@options.servers
@click.option("--copy-to", type=options.PATH, metavar="DIR", help="With --server-path: the copies on this machine.")
@click.option("--server-path", metavar="DIR", help="Where the servers see that folder.")
@options.base
@options.engine_args
@options.as_json
@options.timeout(600, "For each step on each server.")
def rollback(name: str, as_json: bool, **arguments: Any) -> None:
    """Give a name back to the adapter that it meant before its last deployment.

    It switches first, and then compares the server with the trained model. Each further call goes one more deployment
    back. Exits 0 if every server was switched and passed, and otherwise as `verify` does. Keys are as for `deploy`.

    \b
    Examples:
      servable-lora rollback pirate --to http://127.0.0.1:8000
    """
    from servable_lora.workflows import rolling_back  # the other commands should start quickly

    engines: dict[str, Any] = options.take_engine_options(arguments)
    with changing_servers() as on_step:
        report = rolling_back.rollback(name, on_step=on_step, **engines, **arguments)
    finish(report, as_json=as_json, is_rollback=True)
