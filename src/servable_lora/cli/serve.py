"""`servable-lora serve`."""

import dataclasses
import json
import os
import shutil
import sys

import click

from servable_lora.artifacts.folder_names import name_by_folder, name_by_run
from servable_lora.cli import options
from servable_lora.cli.render import render_findings
from servable_lora.cli.terminal import progress_bar, say
from servable_lora.engines.choice import DEFAULT_ENGINE, TargetOptions
from servable_lora.errors import NotRunError, UsageError
from servable_lora.smoke.settings import find_python
from servable_lora.text import shell_command
from servable_lora.workflows.serving import ServePlan, plan_serving


@click.command()
@click.argument("words", metavar="[NAME=]PATH... [-- FLAGS]", type=options.PATH, nargs=-1, required=True)
@options.base
@options.vllm
@options.vllm_python
@click.option("--print", "only_print", is_flag=True, help="Print the command and a request, and run nothing.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["shell", "json", "compose", "kubernetes"]),
    default="shell",
    help="What --print writes. All but shell are for vLLM's official image.",
)
def serve(
    words: tuple[str, ...], base: str | None, vllm: str | None, vllm_python: str | None, only_print: bool, form: str
) -> None:
    """Verify adapters, work out vLLM's flags, and serve them.

    The adapters share one base. A training run's folder stands for its last adapter. FLAGS go to vLLM.

    \b
    Examples:
      servable-lora serve runs/pirate --print
      servable-lora serve pirate=runs/pirate poet=runs/poet --print -- --port 9000
      servable-lora serve runs/pirate --print --format compose
    """
    from servable_lora.smoke.children import find_installation

    if form != "shell" and not only_print:
        raise UsageError("--format is for what is printed. Add --print.")
    split = next((number for number, word in enumerate(words) if word.startswith("-")), len(words))
    with progress_bar() as progress:
        installed = None
        try:
            installed = find_installation(find_python(vllm_python))
        except NotRunError as error:
            if vllm_python or not (only_print or shutil.which("vllm")):
                raise UsageError(
                    f"{error.detail} Pass a Python that has it with --vllm-python, or add --print."
                ) from None
        target = TargetOptions.of(vllm, None)
        target = target.with_installation(installed) if installed else target
        if form != "shell":  # the image is for GPUs
            target = dataclasses.replace(target, is_cpu_build=False)
        naming = name_by_folder if form == "shell" else name_by_run
        found = plan_serving(words[:split], words[split:], base, target, progress, naming)
    render_findings(found.report)
    if found.report.verdict != "servable":
        if found.shown:
            say(f"To serve it anyway:\n  {shell_command(found.shown)}", always=True)
        sys.exit(found.report.exit_code())
    if only_print:
        click.echo(shell_command(found.shown) if form == "shell" else _for_a_container(found, form))
        say(
            f"To use an adapter, a request must give the adapter's name as its model:\n  {_request(found)}",
            always=True,
        )
        return
    say(shell_command(found.shown), always=True)
    command = DEFAULT_ENGINE.command_in(installed, found.argv) if installed else list(found.argv)
    os.execvpe(command[0], command, os.environ | (installed.variables if installed else {}))


def _for_a_container(found: ServePlan, form: str) -> str:
    from servable_lora.workflows import handover

    assert found.container is not None
    container = found.container()
    if form == "json":
        return json.dumps({"names": found.names, "argv": found.shown, "container": container._asdict()}, indent=2)
    return (handover.compose if form == "compose" else handover.kubernetes)(container, found.names).rstrip()


def _request(found: ServePlan) -> str:
    port = found.argv[found.argv.index("--port") + 1] if "--port" in found.argv[:-1] else "8000"
    body = json.dumps({"model": found.names[0], "messages": [{"role": "user", "content": "Hello"}]})
    url = f"http://127.0.0.1:{port}/v1/chat/completions"
    return shell_command(["curl", url, "-H", "Content-Type: application/json", "-d", body])
