"""`servable-lora prune`."""

import sys
from typing import TYPE_CHECKING

import click

from servable_lora.cli import options
from servable_lora.cli.terminal import print_json, say
from servable_lora.text import count, printable

if TYPE_CHECKING:
    from servable_lora.workflows.pruning import Pruning


@click.command()
@click.argument("folders", nargs=-1, type=options.PATH, metavar="[DIR]...")
@click.option("--server", "servers", metavar="URL", multiple=True, help="A server whose adapters stay. Once for each.")
@click.option(
    "--keep", type=click.IntRange(1), default=3, show_default=True, metavar="N", help="Rollbacks that stay possible."
)
@click.option("--all", "everything_else", is_flag=True, help="No other server or printed command needs anything here.")
@click.option("--yes", is_flag=True, help="Remove without asking.")
@options.as_json
@options.timeout(10, "For each server's answers.")
def prune(
    folders: tuple[str, ...],
    servers: tuple[str, ...],
    keep: int,
    everything_else: bool,
    yes: bool,
    as_json: bool,
    timeout: float,
) -> None:
    """Remove deployed copies and downloads that are no longer needed.

    It shows them first, and asks. It looks at the folders from which the servers read, at each DIR, and at the cache.
    If a server does not answer, it removes nothing and exits 3.

    \b
    Examples:
      servable-lora prune --server http://127.0.0.1:8000
    """
    from servable_lora.workflows import pruning  # the other commands should start quickly

    def confirm(plan: "Pruning") -> bool:
        if as_json:
            return yes
        _show(plan)
        if yes or not plan.unneeded:
            return yes
        if not sys.stdin.isatty():
            click.echo("Nothing was removed. To remove them, pass --yes.")
            return False
        try:
            return click.confirm("Remove them?")
        except click.Abort:
            raise KeyboardInterrupt from None

    result = pruning.prune(
        folders, servers, keep=keep, everything_else=everything_else, timeout=timeout, confirm=confirm
    )
    if as_json:
        print_json(result.to_dict())
    elif result.error:
        say(f"servable-lora: {printable(result.error)} Nothing was removed.", always=True)
    elif result.is_done and result.unneeded:
        click.echo(f"Removed {_amount(result)}.")
    sys.exit(3 if result.error else 0)


def _show(plan: "Pruning") -> None:
    for item in plan.items:
        if item.kept_because:
            click.echo(printable(f"keep    {item.path}: {item.kept_because}"))
        else:
            click.echo(printable(f"remove  {item.path}"))

    if plan.unneeded:
        click.echo(f"No longer needed: {_amount(plan)}.")
    else:
        click.echo("There is nothing to remove.")


def _amount(pruning: "Pruning") -> str:
    return f"{count(len(pruning.unneeded), 'item')}, {pruning.freed_bytes / 1e6:,.1f} MB"
