"""`servable-lora explain`."""

import sys
from functools import partial
from typing import Annotated, BinaryIO

import typer

from servable_lora.cli.render import render_causes
from servable_lora.cli.terminal import usage_errors
from servable_lora.errors import UsageError
from servable_lora.rules import RULES
from servable_lora.text import did_you_mean


def explain(
    what: Annotated[str, typer.Argument(metavar="RULE|LOGFILE|-", help="A rule's name, a vLLM log, or - to read one.")],
) -> None:
    """Explain a rule, or name the root cause in a vLLM log. Exits 3 if it knows none."""
    if rule := RULES.get(what):
        typer.echo(f"{rule.name} ({rule.label})\n\n{rule.explanation}")
    elif what == "-":
        _explain_log(sys.stdin.buffer)
    else:
        with usage_errors():
            try:
                with open(what, "rb") as log:  # noqa: PTH123
                    _explain_log(log)
            except OSError as error:
                guess = did_you_mean(what, list(RULES))
                raise UsageError(f"{what} is not a rule, nor a file that can be read. {guess}".strip()) from error


def _explain_log(log: BinaryIO) -> None:
    from servable_lora.smoke.signatures import diagnose

    if not (causes := diagnose(iter(partial(log.read, 1 << 20), b""))):
        typer.echo(
            "No known cause shows in this log. `servable-lora verify` checks the adapter, and `doctor` the host."
        )
        raise typer.Exit(3)
    render_causes(causes)
