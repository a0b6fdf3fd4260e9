"""`servable-lora verify`."""

import sys
from typing import Any

import click

from servable_lora.cli import options
from servable_lora.cli.render import render, render_next_steps
from servable_lora.cli.terminal import progress_bar, say
from servable_lora.errors import UsageError
from servable_lora.smoke.settings import Smoke
from servable_lora.workflows import verification


@click.command()
@click.argument("paths", metavar="PATH...", type=options.PATH, nargs=-1, required=True)
@options.base
@options.vllm
@options.vllm_args
@options.sglang
@options.sglang_args
@options.as_json
@click.option("--quiet", "-q", is_flag=True, help="Show only the adapters that have a warning or an error.")
@click.option("--strict", is_flag=True, help="Exit 1 on a warning.")
@click.option("--smoke", metavar="loader|engine|URL", help="Also try it in a real engine, or in a running one.")
@options.vllm_python
@options.sglang_python
@click.option("--devices", metavar="0,1", help="The engine's GPUs. Default: the freest.")
@click.option("--gpu-memory", type=float, metavar="SHARE", help="The engine's share of each. Default: what it needs.")
@options.timeout(Smoke.timeout, "For the engine's start, and for the test of each adapter.")
@options.trust_remote_code
def verify(
    paths: tuple[str, ...],
    as_json: bool,
    quiet: bool,
    strict: bool,
    smoke: str | None,
    vllm_python: str | None,
    sglang_python: str | None,
    devices: str | None,
    gpu_memory: float | None,
    timeout: float,
    **arguments: Any,
) -> None:
    """Check adapters, and print the command that serves them.

    PATH is an adapter's folder or Hub id, or a training run's folder. A folder may be in s3:// or gs://.

    Exits 0 if all are servable, 1 if one is not, 2 on a wrong call, and 3 if something could not be checked.

    \b
    Examples:
      servable-lora verify runs/pirate
      servable-lora verify runs/pirate --vllm 0.32 --quiet --strict
      servable-lora verify runs/pirate --vllm-args "--enable-lora --max-lora-rank 32"
      servable-lora verify runs/pirate --sglang 1.0.1
    """
    test = None
    if smoke is not None:
        test = Smoke(
            smoke,
            python=vllm_python,
            devices=devices,
            gpu_memory=gpu_memory,
            timeout=timeout,
            sglang_python=sglang_python,
        )
        if test.kind != "server":
            say("Starting an engine for the smoke test, which can take minutes.")
    elif (devices, gpu_memory) != (None, None):
        raise UsageError("--devices and --gpu-memory are for a smoke test. Add --smoke engine.")
    else:
        arguments |= {"vllm_python": vllm_python, "sglang_python": sglang_python}
    with progress_bar() as progress:
        report = verification.verify(paths, smoke=test, progress=progress, **arguments)
    render(report, as_json=as_json, quiet=quiet, strict=strict)
    if not (as_json or quiet):
        render_next_steps(report)
    sys.exit(report.exit_code(strict=strict))
