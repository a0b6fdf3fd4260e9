"""The options that several commands have."""

from collections.abc import Callable

import click

from servable_lora.engines.choice import newest

Option = Callable[[Callable[..., None]], Callable[..., None]]

PATH = click.Path(readable=False)
"""Completed as a path, and checked by the commands themselves: many may also be Hub ids."""


def timeout(seconds: float, meaning: str) -> Option:
    return click.option("--timeout", type=float, default=seconds, show_default=True, metavar="SECONDS", help=meaning)


base = click.option(
    "--base", type=PATH, metavar="MODEL", help="The base model's folder or Hub id, if not the recorded one."
)


def _version(key: str, meaning: str) -> Option:
    def complete(_context: click.Context, _option: click.Parameter, typed: str) -> list[str]:
        return [version for each in newest(key).recorded_versions() if (version := str(each.version)).startswith(typed)]

    return click.option(f"--{key}", metavar="VERSION", help=meaning, shell_complete=complete)


vllm = _version("vllm", "The vLLM version. Default: the manifest's, the installed one, or the newest known.")
vllm_args = click.option("--vllm-args", metavar="FLAGS", help="Check for an existing server with exactly these flags.")
vllm_python = click.option(
    "--vllm-python", type=PATH, metavar="PYTHON", help="The Python that has vLLM, if not this one."
)
sglang = _version("sglang", "The SGLang version. Without an option for vLLM, only SGLang is meant.")
sglang_args = click.option("--sglang-args", metavar="FLAGS", help="The same as --vllm-args, for SGLang.")
sglang_python = click.option("--sglang-python", type=PATH, metavar="PYTHON", help="The Python that has SGLang.")
trust_remote_code = click.option("--trust-remote-code", is_flag=True, help="Run code that comes with the base.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
