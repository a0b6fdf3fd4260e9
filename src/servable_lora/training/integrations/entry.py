"""The `servable_lora` entry of a framework's config: `true`, or the callback's arguments."""

import contextlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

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

    version = options.get("vllm")
    if isinstance(version, float):
        if round(version, 1) == version:
            raise UsageError(f'YAML read vllm as the number {version}. Put it in quotes, as in "{version}0".')
        options["vllm"] = str(version)
    if isinstance(options.get("sglang"), float):
        raise UsageError(f"YAML read sglang as the number {options['sglang']}. Give all three parts, as in 1.0.1.")
    return options


def _checked(options: Mapping[str, Any], owner: type) -> dict[str, Any]:
    """Return a copy of the options, after checking that the constructor of `owner` takes each of them."""
    known = list(inspect.signature(owner).parameters)
    for name in options:
        if name not in known:
            raise UsageError(f"There is no option {name!r}. {choices_hint(str(name), known)}")
    return dict(options)
