"""`servable-lora verify`."""

import json
from typing import Annotated

import typer

from servable_lora import pipeline
from servable_lora.cli.render import render
from servable_lora.cli.terminal import progress_bar, usage_errors


def verify(
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="An adapter's folder or Hub id, or a training run's folder.")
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
    with usage_errors(), progress_bar() as progress:
        report = pipeline.verify(paths, base=base, vllm=vllm, vllm_args=vllm_args, progress=progress)
    if as_json:
        typer.echo(json.dumps(report.to_dict(), indent=2))
    else:
        render(report)
    raise typer.Exit(report.exit_code(strict=strict))
