"""The `servable-lora` command."""

from typing import Annotated

import typer

from servable_lora.cli import doctor, explain, fix, serve, verify
from servable_lora.target.server import version_of

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (verify.verify, fix.fix, serve.serve, doctor.doctor, explain.explain):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"servable-lora {version_of('servable-lora')}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Check that vLLM serves a LoRA adapter as it was trained."""
