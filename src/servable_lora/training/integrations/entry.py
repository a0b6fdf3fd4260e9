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
    try:
        yield
    except (UsageError, PreflightError, NotServableError) as error:
        if not from_command_line:
            raise
        print(f"{ENTRY}: {error}", file=sys.stderr)
        raise SystemExit(2 if isinstance(error, UsageError) else 1) from None


def arguments_from(entry: object) -> dict[str, Any] | None:
    """None if it is switched off."""
    if entry is None or isinstance(entry, bool):
        return {} if entry else None
    if not isinstance(entry, Mapping):
        raise UsageError(f"The entry is {entry!r}. It must be true, false, or a mapping of the callback's arguments.")
    options = _checked(entry, ServableLoRA)
    if isinstance(smoke := options.get("smoke"), Mapping):
        options["smoke"] = Smoke(**{"level": "engine", **_checked(smoke, Smoke)})
    if isinstance(deployment := options.get("deploy_to"), Mapping):
        options["deploy_to"] = Deployment(**{"to": (), **_checked(deployment, Deployment)})
    if isinstance(version := options.get("vllm"), float):
        if round(version, 1) == version:
            raise UsageError(f'YAML read vllm as the number {version}. Put it in quotes, as in "{version}0".')
        options["vllm"] = str(version)
    if isinstance(options.get("sglang"), float):
        raise UsageError(f"YAML read sglang as the number {options['sglang']}. Give all three parts, as in 1.0.1.")
    return options


def _checked(options: Mapping[str, Any], owner: type) -> dict[str, Any]:
    known = list(inspect.signature(owner).parameters)
    for name in options:
        if name not in known:
            raise UsageError(f"There is no option {name!r}. {choices_hint(str(name), known)}")
    return dict(options)
