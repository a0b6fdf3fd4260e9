"""The `servable_lora` entry of a framework's config: `true`, or the callback's arguments."""

import contextlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from servable_lora.engines import registry
from servable_lora.errors import NotServableError, PreflightError, UsageError
from servable_lora.smoke.settings import Smoke
from servable_lora.text import choices_hint
from servable_lora.training.arguments import Deployment
from servable_lora.training.callback import ServableLoRA

ENTRY = "servable_lora"


@contextlib.contextmanager
def without_traceback(*, from_command_line: bool = True) -> Iterator[None]:
    """On a command line, turn an error that is meant for the user into a message and an exit code."""
    try:
        yield
    except (UsageError, PreflightError, NotServableError) as error:
        if not from_command_line:
            raise
        print(f"{ENTRY}: {error}", file=sys.stderr)
        raise SystemExit(2 if isinstance(error, UsageError) else 1) from None


def arguments_from(entry: object) -> dict[str, Any] | None:
    """Return the callback's arguments from the entry, or None if the entry is absent or false."""
    if entry is None or entry is False:
        return None
    if entry is True:
        return {}
    if not isinstance(entry, Mapping):
        raise UsageError(f"The entry is {entry!r}. It must be true, false, or a mapping of the callback's arguments.")
    options = _checked(entry, ServableLoRA)

    smoke = options.get("smoke")
    if isinstance(smoke, Mapping):
        smoke_options = _checked(smoke, Smoke)
        smoke_options.setdefault("level", "engine")
        options["smoke"] = Smoke(**smoke_options)

    deployment = options.get("deploy_to")
    if isinstance(deployment, Mapping):
        deployment_options = _checked(deployment, Deployment)
        deployment_options.setdefault("to", ())
        options["deploy_to"] = Deployment(**deployment_options)

    for engine in registry.registered():
        if isinstance(options.get(engine.key), float):
            options[engine.key] = _version_from_number(engine.key, options[engine.key])
    return options


def _version_from_number(key: str, number: float) -> str:
    """YAML reads a version without quotes as a number, which drops the last digit of one such as 0.30."""
    newest = registry.newest(key)
    if newest.releases.significant_numbers > 2:
        raise UsageError(f"YAML read {key} as the number {number}. Give all three parts, as in {newest.version}.")
    if round(number, 1) == number:
        raise UsageError(f'YAML read {key} as the number {number}. Put it in quotes, as in "{number}0".')
    return str(number)


def _checked(options: Mapping[str, Any], owner: type) -> dict[str, Any]:
    """Return a copy of the options, after checking that the constructor of `owner` takes each of them."""
    known = list(inspect.signature(owner).parameters)
    for name in options:
        if name not in known:
            raise UsageError(f"There is no option {name!r}. {choices_hint(str(name), known)}")
    return dict(options)
