"""What the rest of the package needs from an inference engine."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol

from servable_lora.artifacts.base_model import BaseModel
from servable_lora.artifacts.evidence import Output
from servable_lora.artifacts.versions import VersionSource
from servable_lora.engines.diagnosis import KnownError
from servable_lora.formats.chat_templates import Chat
from servable_lora.rules import CheckInput, Target

Check = CheckInput["Engine"]
"""An adapter together with the engine that it is checked for."""


class ServedAdapter(NamedTuple):
    check: Check
    name: str
    """What requests call it."""
    path: str
    """Where the server finds it."""


class Installation(NamedTuple):
    """The engine that an interpreter has."""

    python: str
    distribution: str
    version: str

    @property
    def is_cpu_build(self) -> bool:
        return "cpu" in self.distribution + self.version

    @property
    def variables(self) -> dict[str, str]:
        """As if its environment were active: the engine runs programs from there, such as `ninja`."""
        return {"PATH": os.pathsep.join([str(Path(self.python).parent), os.environ.get("PATH", os.defpath)])}


class GpuChoice(NamedTuple):
    numbers: tuple[int, ...]
    """As `nvidia-smi` counts them. Empty for the first GPU that the engine sees by itself."""
    share: float
    """Of each GPU's memory."""


class Launch(NamedTuple):
    """How to start a server for a smoke test."""

    command: list[str]
    variables: dict[str, str]
    in_float32: bool


class Server(Protocol):
    """A running server. An error status raises `HttpError`, and any other failure `NotRunError`."""

    left_loaded: bool
    """Whether an adapter could not be unloaded. Its files must then stay, because the server may read them again."""

    def is_healthy(self) -> bool: ...
    def version(self) -> str: ...
    def tokenize(self, model: str, text: str) -> list[int]: ...

    def chat_prompt(self, model: str, chat: Chat) -> list[int]:
        """The token ids into which it turns a chat request."""

    def base_model(self) -> tuple[str, str]:
        """The name under which it serves its base model, and where it loaded that from."""

    def adapter(self, folder: Path, *, fused_experts: bool) -> AbstractContextManager[str]:
        """Load an adapter under a new name, give that name, and unload it afterwards."""

    def log_probabilities(self, model: str, token_ids: Sequence[int], *, with_head_lora: bool = False) -> list[float]:
        """Of each token after the first. `with_head_lora` asks in a way that shows LoRA on `lm_head` too."""

    def pooled(self, model: str, task: Output, texts: Sequence[Sequence[int]]) -> list[list[float]]:
        """Each text's scores, as the head gives them, or its vector."""


class Engine(Target, Protocol):
    """One version of an engine, with the flags of a given server or without."""

    distributions: ClassVar[Sequence[str]]
    known_errors: ClassVar[Sequence[KnownError]]

    @property
    def source(self) -> VersionSource: ...

    # What it does with an adapter
    @property
    def args(self) -> tuple[str, ...] | None:
        """The given server's flags, without keys. None if it will be started with whatever the adapter needs."""

    @property
    def accepts_both_expert_layouts(self) -> bool: ...
    @property
    def has_only_irrelevant_flags(self) -> bool:
        """Whether it answers as it would without any flag."""

    @property
    def is_cpu_build(self) -> bool: ...

    @property
    def served_names(self) -> Mapping[str, str]:
        """The names that the given server already has, each with its path if it is an adapter's."""

    @property
    def gpu_count(self) -> int: ...

    def lora_bytes(self, base: BaseModel) -> int:
        """The GPU memory that it sets aside for adapters as it starts."""

    def with_args(self, args: Sequence[str]) -> "Engine": ...
    def as_cpu_build(self) -> "Engine": ...

    def recorded_versions(self) -> Sequence["Engine"]: ...

    # How it starts
    def required_flags(self, checks: Sequence[Check]) -> list[str]:
        """What one server needs for all of these adapters, apart from their tokenizers and chat templates."""

    def secret_flags(self, args: Sequence[str]) -> list[str]: ...
    def serve_command(self, adapters: Sequence[ServedAdapter]) -> list[str]: ...

    def command_in(self, installation: Installation, serve_command: Sequence[str]) -> list[str]:
        """The same command, run by that installation's interpreter."""

    def for_smoke_test(self, checks: Sequence[Check], *, trust_remote_code: bool) -> "Engine":
        """With the flags under which these adapters, which share a base model, are tried."""

    def launch(
        self, installation: Installation, base: BaseModel, gpus: GpuChoice | None, port: int, key: str
    ) -> Launch:
        """A small server that listens on 127.0.0.1 and accepts only `key`."""

    def loader_job(self, checks: Sequence[Check]) -> tuple[Path, object]:
        """The script that loads these adapters into a model without weights, and its request."""

    # How to talk to it
    def connect(self, url: str, key: str | None, seconds_left: Callable[[], float]) -> Server:
        """`seconds_left` is asked before each request, for the time that it may take."""
