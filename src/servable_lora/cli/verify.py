"""`servable-lora verify`."""

from typing import Annotated

import typer

from servable_lora import api
from servable_lora.cli import options
from servable_lora.cli.render import render
from servable_lora.cli.terminal import progress_bar, say, usage_errors
from servable_lora.errors import UsageError
from servable_lora.smoke.options import Smoke


def verify(
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="An adapter's folder or Hub id, or a training run's folder.")
    ],
    base: options.Base = None,
    vllm: options.Vllm = None,
    vllm_args: options.VllmArgs = None,
    as_json: options.Json = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 on a warning.")] = False,
    smoke: Annotated[
        str | None,
        typer.Option(metavar="loader|engine|URL", help="Also try it in a real vLLM. A key goes in VLLM_API_KEY."),
    ] = None,
    vllm_python: options.VllmPython = None,
    devices: Annotated[str | None, typer.Option(metavar="0,1", help="The engine's GPUs. Default: the freest.")] = None,
    gpu_memory: Annotated[
        float | None, typer.Option(metavar="SHARE", help="The engine's share of each GPU. Default: what it needs.")
    ] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="For vLLM's start, and for each request.")] = 600,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Check adapters and print the command that serves them.

    Exits 0 if all are servable, 1 if one is not, 2 on a wrong call, and 3 if something could not be checked.
    """
    with usage_errors(), progress_bar() as progress:
        if smoke is None and (vllm_python, devices, gpu_memory) != (None, None, None):
            raise UsageError("--vllm-python, --devices and --gpu-memory are for a smoke test. Add --smoke engine.")
        test = (
            None
            if smoke is None
            else Smoke(smoke, python=vllm_python, devices=devices, gpu_memory=gpu_memory, timeout=timeout)
        )
        if test and test.kind != "server":
            say("Starting vLLM for the smoke test, which can take minutes.")
        report = api.verify(
            paths,
            base=base,
            vllm=vllm,
            vllm_args=vllm_args,
            smoke=test,
            trust_remote_code=trust_remote_code,
            progress=progress,
        )
    render(report, as_json=as_json)
    raise typer.Exit(report.exit_code(strict=strict))
