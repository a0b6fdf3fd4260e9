"""The options that several commands have."""

from collections.abc import Callable

import click

from servable_lora.engines.choice import DEFAULT_ENGINE

PATH = click.Path(readable=False)
"""Completed as a path, and checked by the commands themselves: many may also be Hub ids."""


def timeout(seconds: float, meaning: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option("--timeout", type=float, default=seconds, show_default=True, metavar="SECONDS", help=meaning)


base = click.option(
    "--base", type=PATH, metavar="MODEL", help="The base model's folder or Hub id, if not the recorded one."
)
vllm = click.option(
    "--vllm",
    metavar="VERSION",
    help="The vLLM version. Default: the manifest's, the installed one, or the newest known.",
    shell_complete=lambda _context, _option, typed: [
        version for engine in DEFAULT_ENGINE.recorded_versions() if (version := str(engine.version)).startswith(typed)
    ],
)
vllm_args = click.option("--vllm-args", metavar="FLAGS", help="Check for an existing server with exactly these flags.")
vllm_python = click.option(
    "--vllm-python", type=PATH, metavar="PYTHON", help="The Python that has vLLM, if not this one."
)
trust_remote_code = click.option("--trust-remote-code", is_flag=True, help="Run code that comes with the base.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
