"""The callback's arguments, once they have been checked."""

from pathlib import Path
from typing import Literal, NamedTuple

from servable_lora.engines.choice import TargetOptions
from servable_lora.formats.chat_templates import Chat
from servable_lora.smoke.settings import Smoke

Preflight = Literal["raise", "warn", "off"]
OnFailure = Literal["warn", "stop", "raise"]


class Options(NamedTuple):
    target: TargetOptions
    preflight: Preflight
    on_failure: OnFailure
    smoke: Smoke | None
    export_dir: Path | None
    chats: tuple[Chat, ...]
    stack: tuple[str, ...]
    merge: bool
    probe: bool
