"""`servable-lora serve`."""

import contextlib
import dataclasses
import json
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from servable_lora.artifacts.folder_names import name_by_folder, name_by_run
from servable_lora.cli import options
from servable_lora.cli.render import render_findings
from servable_lora.cli.terminal import progress_bar, say
from servable_lora.engines.choice import EngineKey, TargetOptions, newest
from servable_lora.errors import NotRunError, UsageError
from servable_lora.rules.conventions import conventions
from servable_lora.smoke.settings import find_python
from servable_lora.text import shell_command

if TYPE_CHECKING:
    from servable_lora.engines.protocol import Installation
    from servable_lora.workflows.serving import ServePlan


@click.command()
@click.argument("words", metavar="[NAME=]PATH... [-- FLAGS]", type=options.PATH, nargs=-1, required=True)
@options.base
@options.vllm
@options.vllm_python
@options.sglang
@options.sglang_python
@click.option("--print", "only_print", is_flag=True, help="Print the command and a request, and run nothing.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["shell", "json", "compose", "kubernetes"]),
    default="shell",
    help="What --print writes. All but shell are for the engine's official image.",
)
def serve(
    words: tuple[str, ...],
    base: str | None,
    vllm: str | None,
    vllm_python: str | None,
    sglang: str | None,
    sglang_python: str | None,
    only_print: bool,
    form: str,
) -> None:
    """Verify adapters, work out the server's flags, and serve them.

    The adapters share one base. A training run's folder stands for its last adapter. FLAGS go to the server.

    \b
    Examples:
      servable-lora serve runs/pirate --print
      servable-lora serve pirate=runs/pirate poet=runs/poet --print -- --port 9000
      servable-lora serve runs/pirate --print --format compose
      servable-lora serve runs/pirate --sglang 1.0.1 --print
    """
    from servable_lora.cli.foreground import run_server
    from servable_lora.workflows.serving import NamedAdapter, plan_serving

    if form != "shell" and not only_print:
        raise UsageError("--format is for what is printed. Add --print.")
    split = next((number for number, word in enumerate(words) if word.startswith("-")), len(words))
    if (sglang or sglang_python) and (vllm or vllm_python):
        raise UsageError("A server has one engine. Pass the options of vLLM or those of SGLang.")
    if not (adapters := [NamedAdapter.find(word) for word in words[:split]]):
        raise UsageError("Name an adapter before the server's flags.")
    only_for_sglang = all(each.location.manifest and each.location.manifest.only_sglang for each in adapters)
    is_sglang = sglang or sglang_python or (only_for_sglang and not (vllm or vllm_python))
    key: EngineKey = "sglang" if is_sglang else "vllm"
    installed = _in_python(key, sglang_python or vllm_python, only_print=only_print)
    checked = installed or (None if only_print else _on_path(key))
    if not (checked or only_print or vllm or sglang):
        say(f"The version of the {key} on PATH is not known. Pass it with --{key}, or use --{key}-python.", always=True)
    with progress_bar() as progress:
        target = TargetOptions.of(vllm, None, sglang)
        target = target.with_engine(target.of_engine(key))
        target = target.with_installation(checked) if checked else target
        if form != "shell":  # the image is for GPUs
            target = target.with_engine(dataclasses.replace(target.each[0], is_cpu_build=False))
        naming = name_by_folder if form == "shell" else name_by_run
        found = plan_serving(adapters, words[split:], base, target, progress, naming)
    render_findings(found.report)
    if found.report.verdict != "servable":
        if found.shown:
            say(f"To serve it anyway:\n  {shell_command(found.shown)}", always=True)
        sys.exit(found.report.exit_code())
    if only_print:
        click.echo(shell_command(found.shown) if form == "shell" else _for_a_container(found, form))
    else:
        say(shell_command(found.shown), always=True)
    what = "the adapter's name" if found.models == found.names else "BASE:NAME, and not the name alone,"
    say(f"To use an adapter, a request must give {what} as its model:\n  {_request(found, key)}", always=True)
    if only_print:
        return
    command = newest(key).command_in(installed, found.argv) if installed else list(found.argv)
    sys.exit(run_server(newest(key), command, installed.variables if installed else {}))


def _in_python(key: EngineKey, python: str | None, *, only_print: bool) -> "Installation | None":
    """The engine in the given Python or this one. None if the command is only printed, or is run from PATH."""
    from servable_lora.smoke.children import find_installation

    try:
        return find_installation(find_python(python), key)
    except NotRunError as error:
        if python or not (only_print or shutil.which(key)):
            raise UsageError(f"{error.detail} Pass a Python that has it with --{key}-python, or add --print.") from None
    return None


def _on_path(key: EngineKey) -> "Installation | None":
    """The engine behind the command on PATH, whose Python is usually beside it."""
    from servable_lora.smoke.children import find_installation

    if command := shutil.which(key):
        with contextlib.suppress(NotRunError, UsageError):
            return find_installation(find_python(Path(command).resolve().with_name("python")), key)
    return None


def _for_a_container(found: "ServePlan", form: str) -> str:
    from servable_lora.workflows import handover

    assert found.container is not None
    container = found.container()
    if form == "json":
        content = {"names": found.names, "models": found.models, "argv": found.shown, "container": container._asdict()}
        return json.dumps(content, indent=2)
    return (handover.compose if form == "compose" else handover.kubernetes)(container, found.names).rstrip()


def _request(found: "ServePlan", key: str) -> str:
    usual = conventions(newest(key)).default_port
    port = found.argv[found.argv.index("--port") + 1] if "--port" in found.argv[:-1] else usual
    request = found.requests[0]
    url = f"http://127.0.0.1:{port}{request.route}"
    return shell_command(["curl", url, "-H", "Content-Type: application/json", "-d", json.dumps(request.body)])
