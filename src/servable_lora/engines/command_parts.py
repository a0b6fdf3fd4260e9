"""What the serve commands of all engines are built from."""

from collections.abc import Sequence
from itertools import pairwise

from servable_lora.artifacts.base_lookup import whole_snapshot
from servable_lora.artifacts.base_model import BaseModel
from servable_lora.engines.launcher import ServedAdapter
from servable_lora.engines.mounts import reachable
from servable_lora.formats.command_line import without
from servable_lora.rules import Check


def base_and_flags(base: BaseModel, flags: Sequence[str], *, portable: bool) -> tuple[str, list[str]]:
    """Return the model to start the server on, and `flags` together with the flags that select its commit.

    A server that is given a Hub id asks the Hub for it. That fails behind a mirror that is down or knows only branch
    names, even if the cache has the model. So on this machine it is given the snapshot's folder, and is told to answer
    to the id. A `portable` command is for another machine, and pins the commit instead.
    """
    if base.revision is None or _has_other_revision(flags, base.revision):
        return base.id, list(flags)

    others = list(flags)
    if "--revision" in flags:
        others = without(flags, ("--revision",))

    snapshot = None if portable else whole_snapshot(base)
    if snapshot is None:
        return base.id, ["--revision", base.revision, *others]
    if "--served-model-name" in others:
        return str(snapshot), others
    return str(snapshot), ["--served-model-name", base.id, *others]


def _has_other_revision(flags: Sequence[str], commit: str) -> bool:
    return any(flag == "--revision" and value != commit for flag, value in pairwise(flags))


def prompt_flags(check: Check, adapter_path: str) -> list[str]:
    """Return the flags that point the server to files in the adapter's folder, such as its chat template."""
    relative_paths = {need.flag: need.path for need in check.prompt_needs if need.path}
    argv = []
    for flag, relative_path in relative_paths.items():
        path = adapter_path if relative_path == "." else f"{adapter_path}/{relative_path}"
        argv += check.engine.command_line.prompt_flag(flag, path)
    return argv


def without_lora_flags(argv: Sequence[str]) -> list[str]:
    """Return a given server's flags for a merged model, which has no adapter and no revision."""
    lora_flags = [word for word in argv if word.startswith("--") and "lora" in word]
    return without(argv, ("--revision", *lora_flags))


def rank_with_room(checks: Sequence[Check]) -> int:
    """Return a limit for the rank that later adapters are likely to fit under. Raising it takes a restart."""
    return max(64, *(2 * check.config.max_rank for check in checks))


def for_a_container(adapters: Sequence[ServedAdapter]) -> list[ServedAdapter]:
    """Return the adapters with the paths under which they are mounted."""
    return [adapter._replace(path=reachable(adapter.path)) for adapter in adapters]


def model_in_container(model: str, argv: Sequence[str]) -> tuple[str, list[str]]:
    """Return the path under which the model is mounted, and flags with which it keeps its name."""
    path = reachable(model)
    if path == model or "--served-model-name" in argv:
        return path, list(argv)
    return path, [*argv, "--served-model-name", model]
