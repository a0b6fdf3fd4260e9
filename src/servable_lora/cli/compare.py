"""`servable-lora compare`."""

import sys
from typing import Any

import click

from servable_lora.cli import options
from servable_lora.cli.render import render
from servable_lora.cli.terminal import progress_bar


@click.command()
@click.argument("path", type=options.PATH)
@click.option(
    "--with",
    "other",
    type=options.PATH,
    metavar="URL|FOLDER",
    required=True,
    help="A running server, the folder of a merged or quantized model, or a GGUF file.",
)
@click.option("--model", metavar="NAME", help="The model's name on that server, if it has several.")
@options.chats
@options.base
@options.as_json
@options.timeout(600, "For the server's part, and again for PEFT's.")
@options.trust_remote_code
def compare(path: str, other: str, as_json: bool, **arguments: Any) -> None:
    """Say where a served or exported model first differs from the trained one.

    PATH is the adapter. The stages are the prompt's text, its tokens, the base model, the adapter's effect, the
    sampling defaults and the stop token. Nothing is changed on the server. A key goes in VLLM_API_KEY or
    SGLANG_API_KEY, and for any other server in SERVABLE_LORA_API_KEY.

    Exits 0 if they are the same, 1 if they differ, 2 on a wrong call, and 3 if the adapter's effect was not measured.

    \b
    Examples:
      servable-lora compare runs/pirate --with http://127.0.0.1:8000
    """
    from servable_lora.workflows import comparing  # the other commands should start quickly

    with progress_bar(in_bytes=False, also_in_logs=True) as progress:
        report = comparing.compare(path, other, progress=progress, **arguments)
    render(report, as_json=as_json)
    sys.exit(report.exit_code())
