"""`servable-lora verify`."""

import sys
from typing import Any

import click

from servable_lora.cli import options
from servable_lora.cli.render import render, render_next_steps
from servable_lora.cli.terminal import progress_bar, say
from servable_lora.engines import registry
from servable_lora.engines.choice import EngineChoices
from servable_lora.errors import UsageError
from servable_lora.smoke.settings import Smoke, python_argument
from servable_lora.workflows import verification


@click.command()
@click.argument("paths", metavar="PATH...", type=options.PATH, nargs=-1, required=True)
@options.base
@options.engine_versions_and_args
@options.as_json
@click.option("--quiet", "-q", is_flag=True, help="Show only the adapters that have a warning or an error.")
@click.option("--strict", is_flag=True, help="Exit 1 on a warning.")
@options.require
@click.option("--smoke", metavar="loader|engine|URL", help="Also try it in a real engine, or in a running one.")
@options.chats
@options.engine_pythons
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
    given = options.take_engine_options(arguments)
    choices = EngineChoices.of(**given)
    test = None
    if smoke is not None:
        pythons: dict[str, Any] = {}
        for engine in registry.registered():
            if f"{engine.key}_python" in given:
                pythons[python_argument(engine.key)] = given[f"{engine.key}_python"]
        test = Smoke(smoke, devices=devices, gpu_memory=gpu_memory, timeout=timeout, **pythons)
        if test.kind != "server":
            say("Starting an engine for the smoke test, which can take minutes.")
    elif devices is not None or gpu_memory is not None:
        raise UsageError("--devices and --gpu-memory are for a smoke test. Add --smoke engine.")
    else:
        choices = verification.with_pythons(choices, **given)

    with progress_bar() as progress:
        report = verification.verify_on(choices, paths, smoke=test, progress=progress, **arguments)
    render(report, as_json=as_json, quiet=quiet, strict=strict)
    if not (as_json or quiet):
        render_next_steps(report)
    sys.exit(report.exit_code(strict=strict))
