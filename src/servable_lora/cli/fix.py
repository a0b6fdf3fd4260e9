"""`servable-lora fix`."""

from pathlib import Path
from typing import Annotated

import typer

from servable_lora import api
from servable_lora.cli import options
from servable_lora.cli.render import render
from servable_lora.cli.terminal import say, usage_errors
from servable_lora.manifest import MANIFEST_FILE


def fix(
    path: Annotated[str, typer.Argument(metavar="PATH", help="An adapter's folder or Hub id, or a checkpoint.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder for the result.")],
    base: options.Base = None,
    vllm: options.Vllm = None,
    vllm_args: options.VllmArgs = None,
    merge: Annotated[bool, typer.Option("--merge", help="Write a whole model in place of an adapter.")] = False,
    as_json: options.Json = False,
    shards: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="A DeepSpeed or FSDP checkpoint of the same step, to rebuild from."),
    ] = None,
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="The adapter_config.json that training used.")
    ] = None,
    initial_adapter: Annotated[
        str | None, typer.Option(metavar="DIR", help="For PiSSA and its kin: the adapter before the first step.")
    ] = None,
) -> None:
    """Repair an adapter exactly, into a new folder. Exits 0 only if the result is servable."""
    with usage_errors():
        report = api.fix(
            path,
            out=out,
            base=base,
            vllm=vllm,
            vllm_args=vllm_args,
            merge=merge,
            shards=shards,
            config=config,
            initial_adapter=initial_adapter,
        )
    render(report, as_json=as_json)
    if not (Path(out).expanduser() / MANIFEST_FILE).exists():
        say("Nothing was written.", always=True)
    raise typer.Exit(report.exit_code())
