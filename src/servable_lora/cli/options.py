"""The options that several commands have."""

from typing import Annotated

import typer

Base = Annotated[
    str | None, typer.Option(metavar="MODEL", help="The base model's folder or Hub id, if not the recorded one.")
]
Vllm = Annotated[
    str | None,
    typer.Option(
        metavar="VERSION", help="The vLLM version. Default: the manifest's, the installed one, or the newest known."
    ),
]
VllmArgs = Annotated[
    str | None, typer.Option(metavar="FLAGS", help="Judge for an existing server with exactly these flags.")
]
VllmPython = Annotated[str | None, typer.Option(metavar="PYTHON", help="The Python that has vLLM, if not this one.")]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run code that comes with the base.")]
