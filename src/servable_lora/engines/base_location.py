"""How a server's command names the base model."""

from collections.abc import Sequence
from itertools import pairwise

from servable_lora.artifacts.base_lookup import whole_snapshot
from servable_lora.artifacts.base_model import BaseModel
from servable_lora.engines.command_line import without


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
