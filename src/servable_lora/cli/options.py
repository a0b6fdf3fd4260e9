"""The options that several commands have."""

from collections.abc import Callable
from typing import Any

import click

from servable_lora.engines import registry
from servable_lora.engines.registry import Registration

Option = Callable[[Callable[..., None]], Callable[..., None]]

PATH = click.Path(readable=False)
"""The shell completes it as a path. The commands check it themselves, because many values may also be Hub ids."""


def timeout(seconds: float, meaning: str) -> Option:
    return click.option("--timeout", type=float, default=seconds, show_default=True, metavar="SECONDS", help=meaning)


base = click.option(
    "--base", type=PATH, metavar="MODEL", help="The base model's folder or Hub id, if not the recorded one."
)


def _version_option(engine: Registration) -> Option:
    def complete(_context: click.Context, _option: click.Parameter, typed: str) -> list[str]:
        versions = map(str, engine.load().model.releases.known)
        return [version for version in versions if version.startswith(typed)]

    if engine.key == registry.DEFAULT_KEY:
        meaning = "Default: the manifest's, the installed one, or the newest known."
    else:
        meaning = f"Without an option for another engine, only {engine.name} is meant."
    return click.option(
        f"--{engine.key}", metavar="VERSION", help=f"The {engine.name} version. {meaning}", shell_complete=complete
    )


def _args_option(engine: Registration) -> Option:
    meaning = f"Check for an existing {engine.name} server with exactly these flags."
    return click.option(f"--{engine.key}-args", metavar="FLAGS", help=meaning)


def python_option(engine: Registration) -> Option:
    meaning = f"The Python that has {engine.name}, if not this one."
    return click.option(f"--{engine.key}-python", type=PATH, metavar="PYTHON", help=meaning)


def _for_each_engine(*makers: Callable[[Registration], Option]) -> Option:
    def add_options(command: Callable[..., None]) -> Callable[..., None]:
        options = []
        for engine in registry.registered():
            options += [make(engine) for make in makers]
        for option in reversed(options):  # as stacked decorators are applied
            command = option(command)
        return command

    return add_options


def take_engine_options(arguments: dict[str, Any]) -> dict[str, str]:
    """Remove the engines' options from a command's arguments, and return those that were given."""
    given = {}
    for engine in registry.registered():
        for name in (engine.key, f"{engine.key}_args", f"{engine.key}_python"):
            value = arguments.pop(name, None)
            if value is not None:
                given[name] = value
    return given


engine_args = _for_each_engine(_args_option)
engine_pythons = _for_each_engine(python_option)
engine_versions_and_args = _for_each_engine(_version_option, _args_option)
engine_versions_and_pythons = _for_each_engine(_version_option, python_option)
trust_remote_code = click.option("--trust-remote-code", is_flag=True, help="Run code that comes with the base.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")


chats = click.option(
    "--chats", type=PATH, metavar="FILE", help="Also compare on your own conversations, in JSON or JSONL."
)


require = click.option(
    "--require",
    metavar="EVIDENCE",
    multiple=True,
    help="Fail unless this was compared, such as file-hashes, forward-pass or served-output.",
)
adapters = click.option("--adapters", type=PATH, metavar="DIR", help="Where this machine has the server's adapters.")
servers = click.option(
    "--to", metavar="URL", multiple=True, required=True, help="A running server. Once for each replica."
)
