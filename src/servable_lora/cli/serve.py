"""`servable-lora serve`."""

import contextlib
import dataclasses
import itertools
import json
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from servable_lora.artifacts.folder_names import name_by_folder, name_by_run
from servable_lora.cli import options
from servable_lora.cli.render import render_findings
from servable_lora.cli.terminal import progress_bar, say
from servable_lora.engines import registry
from servable_lora.engines.choice import EngineChoices
from servable_lora.errors import NotRunError, UsageError
from servable_lora.smoke.settings import find_python
from servable_lora.text import shell_command

if TYPE_CHECKING:
    from servable_lora.engines.launcher import Installation
    from servable_lora.workflows.serving import NamedAdapter, ServePlan


@click.command()
@click.argument("words", metavar="[NAME=]PATH... [-- FLAGS]", type=options.PATH, nargs=-1, required=True)
@options.base
@options.engine_versions_and_pythons
@click.option("--print", "only_print", is_flag=True, help="Print the command and a request, and run nothing.")
@click.option("--for-deploy", is_flag=True, help="Prepare the server to take later adapters from `deploy`.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["shell", "json", "compose", "kubernetes"]),
    default="shell",
    help="What --print writes. All but shell are for the engine's official image.",
)
def serve(
    words: tuple[str, ...], base: str | None, only_print: bool, for_deploy: bool, form: str, **arguments: Any
) -> None:
    """Verify adapters, work out the server's flags, and serve them.

    The adapters share one base. A training run's folder stands for its last adapter. FLAGS go to the server.

    \b
    Examples:
      servable-lora serve runs/pirate --print
      servable-lora serve pirate=runs/pirate poet=runs/poet --print -- --port 9000
      servable-lora serve runs/pirate --print --format compose
      servable-lora serve runs/pirate --print --for-deploy
      servable-lora serve runs/pirate --sglang 1.0.1 --print
    """
    from servable_lora.cli.foreground import run_server
    from servable_lora.workflows.serving import NamedAdapter, plan_serving

    if form != "shell" and not only_print:
        raise UsageError("--format is for what is printed. Add --print.")
    given = options.take_engine_options(arguments)
    paths = list(itertools.takewhile(lambda word: not word.startswith("-"), words))
    named_key = _named_engine(given)
    if not paths:
        raise UsageError("Name an adapter before the server's flags.")
    adapters = [NamedAdapter.find(word) for word in paths]
    key = named_key or _recorded_engine(adapters)

    installed = _in_python(key, given.get(f"{key}_python"), only_print=only_print)
    choices = EngineChoices.of(**given).including(key)
    if installed:
        choices = choices.with_installation(key, installed)
    elif not only_print:
        choices = _with_version_on_path(choices, key)
    if form != "shell":  # the image is for GPUs
        choices = choices.with_choice(dataclasses.replace(choices.of_engine(key), is_cpu_build=False))

    naming = name_by_folder if form == "shell" and not for_deploy else name_by_run
    flags = words[len(paths) :]
    if for_deploy and form == "kubernetes":  # a Service is open to the whole cluster
        flags += ("--api-key", "from-the-secret")
    with progress_bar() as progress:
        plan = plan_serving(adapters, flags, base, choices, progress, naming, for_deploy=for_deploy)
    render_findings(plan.report)
    if plan.report.verdict != "servable":
        if plan.shown:
            say(f"To serve it anyway:\n  {_shell_line(plan)}", always=True)
        sys.exit(plan.report.exit_code())

    engine = registry.newest(key)
    keys = [] if only_print else _keys_from_variables(plan)
    _show(plan, form, registry.launcher_for(engine).default_port, only_print=only_print)
    if only_print:
        return
    command = [*plan.argv, *keys]
    variables = dict(plan.setup.variables)
    if installed:
        command = registry.launcher_for(engine).command_in(installed, command)
        variables |= installed.variables
    sys.exit(run_server(engine, command, variables))


def _keys_from_variables(plan: "ServePlan") -> list[str]:
    words = []
    for flag, variable in plan.setup.secret_flags.items():
        key = os.environ.get(variable, "").strip()
        if key:
            words.append(f"{flag}={key}")
        elif flag not in plan.argv:
            raise UsageError(f"The server takes adapters only with a key. Put one of your choice in {variable}.")
    return words


def _shell_line(plan: "ServePlan") -> str:
    """Return the command with its variables. The shell fills in the keys."""
    variables = [f"{name}={shlex.quote(value)}" for name, value in plan.setup.variables.items()]
    keys = [f'{flag} "${{{variable}:?}}"' for flag, variable in plan.setup.secret_flags.items()]
    return " ".join([*variables, shell_command(plan.shown), *keys])


def _named_engine(given: dict[str, str]) -> str | None:
    named = [engine for engine in registry.registered() if given.get(engine.key) or given.get(f"{engine.key}_python")]
    if len(named) > 1:
        raise UsageError(f"A server has one engine. Pass the options of {named[0].name} or those of {named[1].name}.")
    if not named:
        return None
    return named[0].key


def _recorded_engine(adapters: Sequence["NamedAdapter"]) -> str:
    """Return the engine that all their manifests name first, or else the default one."""
    keys = set()
    for adapter in adapters:
        manifest = adapter.location.manifest
        if manifest and manifest.engines:
            keys.add(next(iter(manifest.engines)))
        else:
            keys.add(registry.DEFAULT_KEY)
    if len(keys) == 1:
        return keys.pop()
    return registry.DEFAULT_KEY


def _in_python(key: str, python: str | None, *, only_print: bool) -> "Installation | None":
    """Return the engine that is installed in the given Python, or else in this one.

    If this Python lacks it, return None when the command is only printed, or can be run from PATH.
    """
    from servable_lora.smoke.children import find_installation

    try:
        return find_installation(find_python(python), key)
    except NotRunError as error:
        can_do_without = not python and (only_print or shutil.which(key))
        if not can_do_without:
            raise UsageError(f"{error.detail} Pass a Python that has it with --{key}-python, or add --print.") from None
    return None


def _with_version_on_path(choices: EngineChoices, key: str) -> EngineChoices:
    """Add the version behind the command on PATH, whose Python is usually beside it."""
    from servable_lora.smoke.children import find_installation

    command = shutil.which(key)
    if command:
        with contextlib.suppress(NotRunError, UsageError):
            python = find_python(Path(command).resolve().with_name("python"))
            return choices.with_installation(key, find_installation(python, key))
    if choices.of_engine(key).version is None:
        say(f"The version of the {key} on PATH is not known. Pass it with --{key}, or use --{key}-python.", always=True)
    return choices


def _show(plan: "ServePlan", form: str, default_port: int, *, only_print: bool) -> None:
    """Print the command and a request."""
    if not only_print:
        say(_shell_line(plan), always=True)
    elif form == "shell":
        click.echo(_shell_line(plan))
    else:
        click.echo(_for_a_container(plan, form))

    port = str(default_port)
    if "--port" in plan.argv[:-1]:
        port = plan.argv[plan.argv.index("--port") + 1]
    request = plan.requests[0]
    url = f"http://127.0.0.1:{port}{request.route}"
    curl = shell_command(["curl", url, "-H", "Content-Type: application/json", "-d", json.dumps(request.body)])
    if plan.models == plan.names:
        what = "the adapter's name"
    else:
        what = "BASE:NAME, and not the name alone,"
    say(f"To use an adapter, a request must give {what} as its model:\n  {curl}", always=True)
    if plan.copies_folder:
        deploy = ["servable-lora", "deploy", f"{plan.names[0]}=PATH", "--to", f"http://127.0.0.1:{port}"]
        say(f"To replace it later:\n  {shell_command([*deploy, '--copy-to', str(plan.copies_folder)])}", always=True)


def _for_a_container(plan: "ServePlan", form: str) -> str:
    from servable_lora.workflows import handover

    assert plan.container is not None
    container = plan.container()
    if form == "json":
        content = {"names": plan.names, "models": plan.models, "argv": plan.shown, "container": container._asdict()}
        return json.dumps(content, indent=2)
    if form == "compose":
        return handover.compose(container, plan.names).rstrip()
    return handover.kubernetes(container, plan.names).rstrip()
