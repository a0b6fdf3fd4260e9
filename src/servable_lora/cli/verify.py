"""`servable-lora verify`."""

import json
from typing import Annotated

import typer

from servable_lora import pipeline
from servable_lora.cli.render import render
from servable_lora.errors import UsageError
from servable_lora.text import printable


def verify(
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="An adapter's folder, or a training run's output folder.")
    ],
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The base model's folder or Hub id, if not the recorded one.")
    ] = None,
    vllm: Annotated[
        str | None,
        typer.Option(
            metavar="VERSION", help="The vLLM version. Default: the manifest's, the installed one, or the newest known."
        ),
    ] = None,
    vllm_args: Annotated[
        str | None, typer.Option(metavar="FLAGS", help="Judge for an existing server with exactly these flags.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 on a warning.")] = False,
) -> None:
    """Check adapters and print the command that serves them.

    Exits 0 if all are servable, 1 if one is not, 2 on a wrong call, and 3 if something could not be checked.
    """
    try:
        report = pipeline.verify(paths, base=base, vllm=vllm, vllm_args=vllm_args)
    except UsageError as error:
        typer.echo(f"servable-lora: {printable(str(error))}", err=True)
        raise typer.Exit(2) from None
    if as_json:
        typer.echo(json.dumps(report.to_dict(), indent=2))
    else:
        render(report)
    raise typer.Exit(report.exit_code(strict=strict))
