"""The callback's arguments, once they have been checked."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from servable_lora.engines.choice import TargetOptions
from servable_lora.errors import UsageError
from servable_lora.formats.chat_templates import Chat
from servable_lora.smoke.settings import Smoke
from servable_lora.storage.object_storage import Bucket
from servable_lora.storage.paths import StrPath
from servable_lora.text import choices_hint
from servable_lora.workflows.deploying import check_destination

Preflight = Literal["raise", "warn", "off"]
OnFailure = Literal["warn", "stop", "raise"]


@dataclass(frozen=True)
class Deployment:
    """Where and when the callback deploys.

    Args:
        to: The URL of each replica.
        at: `end` for the final adapter, or `best` for each checkpoint that is the best so far. By default `best` if the
            trainer has a `metric_for_best_model`.
        name: The `model` with which requests get it. By default, the name of the output folder.
        copy_to: The folder for the copies that the servers read. By default `_deployed`, beside the output folder.
        server_path: Where the servers see the output folder, or `copy_to` if that is given.
        timeout: The seconds that each server gets for each step.
    """

    to: Sequence[str] | str
    _: KW_ONLY
    at: Literal["end", "best"] | None = None
    name: str | None = None
    copy_to: StrPath | None = None
    server_path: StrPath | None = None
    timeout: float = 600

    def __post_init__(self) -> None:
        if self.at not in (None, "end", "best"):
            raise UsageError(f"at cannot be {self.at!r}. {choices_hint(str(self.at), ['end', 'best'])}")
        _ = self.urls

    @property
    def urls(self) -> list[str]:
        return check_destination(
            self.to, name=self.name, server_path=self.server_path, copy_to=self.copy_to, timeout=self.timeout
        )


class Options(NamedTuple):
    target: TargetOptions
    preflight: Preflight
    on_failure: OnFailure
    smoke: Smoke | None
    export_dir: Path | Bucket | None
    chats: tuple[Chat, ...]
    stack: tuple[str, ...]
    merge: bool
    probe: bool
    deployment: Deployment | None
