"""How an engine is started."""

import abc
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Generic, NamedTuple, TypeVar

from servable_lora.artifacts.base_model import BaseModel
from servable_lora.errors import NotRunError, UsageError
from servable_lora.rules import Check, EngineModel

EngineT = TypeVar("EngineT", bound=EngineModel, covariant=True)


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
    """Of each GPU's whole memory."""
    share_of_free: float
    """The same amount, as a share of what is free on the fullest of them."""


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
    variables: Mapping[str, str] = {}
    """Its other environment variables."""
    secret_flags: Mapping[str, str] = {}
    """Further flags for `command`, each with the one of `secrets` that is its value."""


class DeploySetup(NamedTuple):
    """What a server needs in order to take later deployments."""

    flags: list[str]
    variables: Mapping[str, str] = {}
    secret_flags: Mapping[str, str] = {}
    """The flags that take a key, each with the environment variable that holds it."""


class Launcher(abc.ABC, Generic[EngineT]):
    """The commands for one engine. Only the first two methods are needed for a verdict and a printed command."""

    distributions: ClassVar[Sequence[str]] = ()
    """The names under which it is installed."""
    default_port: ClassVar[int] = 8000
    has_loader_test: ClassVar[bool] = False
    follows_torch_build: ClassVar[bool] = False
    """Whether it runs on a CPU if torch is a CPU build, and not only if it is such a build itself."""
    needs_even_memory: ClassVar[bool] = False
    """Whether it refuses to split a model between GPUs whose free memory differs by more than a tenth."""

    def __init__(self, engine: EngineT) -> None:
        self.engine = engine

    @abc.abstractmethod
    def required_flags(self, checks: Sequence[Check]) -> list[str]:
        """Return what one server needs for all of these adapters, apart from their tokenizers and chat templates."""

    @abc.abstractmethod
    def serve_command(self, adapters: Sequence[ServedAdapter], *, portable: bool = False) -> list[str]:
        """Return the command. A `portable` one is for another machine, and names no folder in this one's Hub cache."""

    def request_model(self, base_name: str, name: str) -> str:
        """Return the `model` with which a request gets the adapter of this name."""
        return name

    def command_in(self, installation: Installation, serve_command: Sequence[str]) -> list[str]:
        """Return the same command, run by that installation's interpreter."""
        return list(serve_command)

    def container(self, adapters: Sequence[ServedAdapter], secret_flags: Sequence[str]) -> Container:
        raise UsageError(f"{self.engine.name} has no official image. Leave out --format.")

    def deploy_setup(self, checks: Sequence[Check]) -> DeploySetup:
        raise UsageError(f"{self.engine.name} takes no deployments. Leave out --for-deploy.")

    def smoke_flags(self, checks: Sequence[Check]) -> list[str]:
        """Return the flags under which these adapters, which share a base model, are tried."""
        return self.required_flags(checks)

    def lora_bytes(self, base: BaseModel) -> int:
        """Return the GPU memory that it sets aside for adapters as it starts."""
        return 0

    def launch(
        self, installation: Installation, base: BaseModel, gpus: GpuChoice | None, port: int, key: str
    ) -> Launch:
        """Return how to start a small server that listens on 127.0.0.1 and accepts only `key`."""
        raise NotRunError(f"servable-lora cannot start {self.engine.name}.", "Start it, and pass its URL with --smoke.")

    def loader_job(self, checks: Sequence[Check]) -> tuple[Path, object]:
        """Return the script that loads these adapters into a model without weights, and its request."""
        raise NotRunError(
            f"{self.engine.name}'s loader alone shows little, since it uses the tensors only at the first request.",
            "Run `servable-lora verify --smoke engine`.",
        )
