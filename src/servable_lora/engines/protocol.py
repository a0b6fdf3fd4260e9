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

TEMPORARY_PREFIX = "servable-lora-"
"""Of the names under which an adapter is loaded only for a test."""

REPEATABLE_TOKENS = 16
"""A probe of this length is sent one request at a time, so that an idle server rounds it the same way each time."""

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
    lacks_gpu_torch: bool = False

    @property
    def is_cpu_build(self) -> bool:
        return self.lacks_gpu_torch or "cpu" in self.distribution + self.version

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


class Container(NamedTuple):
    """How to run a serve command in the engine's official image."""

    image: str
    command: list[str]
    port: int
    host: str | None
    """The address on which the user has asked it to listen."""
    gpus: int
    volumes: list[str]
    """The files and folders that it reads, which it must see at the same paths."""
    secrets: list[str]
    """The environment variables that hold its keys."""
    health_url: str


class Activity(NamedTuple):
    """What a server's metrics show at one moment."""

    started: float | None
    """When its process started."""
    engines: int
    prefix_cache: bool
    in_flight: int
    finished: int
    longest_seconds: float
    """A time within which nearly all of its requests have finished."""
    batches: Mapping[frozenset[str], float]
    """Each set of adapters that have had requests at the same time, and when they last did."""


class Server(Protocol):
    """A running server. An error status raises `HttpError`, and any other failure `NotRunError`."""

    is_shared: bool
    """Whether other clients may be using it. A probe then takes a request for each token."""
    left_loaded: bool
    """Whether an adapter could not be unloaded. Its files must then stay, because the server may read them again."""

    def is_healthy(self) -> bool: ...
    def version(self) -> str: ...
    def tokenize(self, model: str, text: str) -> list[int]: ...

    def chat_prompt(self, model: str, chat: Chat) -> list[int]:
        """The token ids into which it turns a chat request."""

    def base_model(self) -> tuple[str, str]:
        """The name under which it serves its base model, and where it loaded that from."""

    def adapters(self) -> dict[str, str]:
        """The name and the path of each one that is loaded."""

    def activity(self) -> Activity | None:
        """None if it shows no metrics."""

    def may_have_run_adapters(self, seconds: float) -> bool:
        """For other clients, in the last so many seconds."""

    def load(self, name: str, path: str, *, fused_experts: bool, replace: bool = False) -> None:
        """Raises `NotVisibleError` if the server cannot open the path."""

    def unload(self, name: str) -> bool:
        """False if it has no such adapter."""

    def unload_request(self, name: str) -> tuple[str, dict[str, str]]:
        """The URL and the body with which a user can do that."""

    def adapter(self, path: str, *, fused_experts: bool) -> AbstractContextManager[str]:
        """Load an adapter under a new name, give that name, and unload it afterwards."""

    def stops_at(self, model: str, token: str) -> bool:
        """Whether an answer ends when the model generates this token."""

    def log_probabilities(self, model: str, token_ids: Sequence[int], *, with_head_lora: bool = False) -> list[float]:
        """Of each token after the first. `with_head_lora` asks in a way that shows LoRA on `lm_head` too."""

    def pooled(
        self, model: str, task: Output, texts: Sequence[Sequence[int]], *, activation: bool | None = False
    ) -> list[list[float]]:
        """Each text's scores or its vector, by default as the model gives them.

        `activation` is for a softmax over the scores, or for normalizing the vector. None leaves that to the server.
        """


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
    def serve_command(self, adapters: Sequence[ServedAdapter], *, portable: bool = False) -> list[str]:
        """A `portable` command is for another machine, and names no folder in this one's Hub cache."""

    def container(self, adapters: Sequence[ServedAdapter], secret_flags: Sequence[str]) -> Container: ...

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
    @property
    def switches_at_full_speed(self) -> bool: ...

    @property
    def keeps_base_requests_apart(self) -> bool:
        """False if, on some hardware, a request for the base model gets the adapter of another one in its batch."""

    def hidden_replicas(self, urls: int) -> str | None:
        """How the given flags show more processes than so many URLs can reach, if they do."""

    def why_no_switch(self, *, prefix_cache: bool, is_loaded: bool) -> str | None:
        """Why a name that has been in use cannot be given to another adapter, if it cannot."""

    def connect(
        self, url: str, key: str | None, seconds_left: Callable[[], float], *, is_shared: bool = True
    ) -> Server:
        """`seconds_left` is asked before each request, for the time that it may take. Others may use a shared one."""
