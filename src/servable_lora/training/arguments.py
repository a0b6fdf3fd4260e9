"""The callback's arguments, once they have been checked."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from servable_lora.engines.choice import EngineChoices
from servable_lora.errors import UsageError
from servable_lora.formats.chat_templates import Chat, as_chats
from servable_lora.smoke.settings import Smoke, as_smoke
from servable_lora.storage.object_storage import Bucket, is_url
from servable_lora.storage.paths import StrPath, as_names, expanded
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
        if self.at is not None:
            _check_choice("at", self.at, ["end", "best"])
        _ = self.urls  # which checks the other arguments

    @property
    def urls(self) -> list[str]:
        return check_destination(
            self.to, name=self.name, server_path=self.server_path, copy_to=self.copy_to, timeout=self.timeout
        )


class Options(NamedTuple):
    engines: EngineChoices
    preflight: Preflight
    on_failure: OnFailure
    smoke: Smoke | None
    export_dir: Path | Bucket | None
    chats: tuple[Chat, ...]
    stack: tuple[str, ...]
    merge: bool
    probe: bool
    deployment: Deployment | None

    @classmethod
    def of(
        cls,
        *,
        engines: EngineChoices,
        preflight: Preflight | Literal[False] = "raise",
        on_failure: OnFailure = "warn",
        smoke: Smoke | str | None = None,
        export_dir: StrPath | None = None,
        chats: Sequence[Sequence[Mapping[str, Any]] | Mapping[str, Any]] | None = None,
        stack: Sequence[StrPath] | StrPath | None = None,
        merge: bool = False,
        probe: bool = True,
        deploy_to: Deployment | Sequence[str] | str | None = None,
    ) -> "Options":
        """Check the arguments that `ServableLoRA` describes. Raises `UsageError`."""
        if preflight is False:  # as YAML reads a bare `off`
            preflight = "off"
        _check_choice("preflight", preflight, get_args(Preflight))
        _check_choice("on_failure", on_failure, get_args(OnFailure))
        for name, value in {"merge": merge, "probe": probe}.items():
            if type(value) is not bool:
                raise UsageError(f"{name} must be true or false.")
        if not isinstance(deploy_to, Deployment | None):
            deploy_to = Deployment(deploy_to)
        return cls(
            engines=engines,
            preflight=preflight,
            on_failure=on_failure,
            smoke=as_smoke(smoke),
            export_dir=_export_place(export_dir),
            chats=as_chats(chats),
            stack=as_names("stack", stack),
            merge=merge,
            probe=probe,
            deployment=deploy_to,
        )


def _check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise UsageError(f"{name} cannot be {value!r}. {choices_hint(str(value), choices)}")


def _export_place(export_dir: StrPath | None) -> Path | Bucket | None:
    has_valid_type = isinstance(export_dir, str | os.PathLike | None)
    if not has_valid_type or (export_dir and Path(export_dir).is_file()):
        raise UsageError(f"export_dir is {export_dir!r}. It must be the path of a folder.")
    if not export_dir:
        return None
    if is_url(export_dir):
        return Bucket(str(export_dir))
    return expanded(export_dir).absolute()
