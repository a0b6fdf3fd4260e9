"""The list of engines. Outside an engine's own package, only this module names one."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from servable_lora.engines.diagnosis import KnownError
from servable_lora.engines.launcher import Launcher
from servable_lora.engines.server_client import ClientFactory
from servable_lora.formats.command_line import CommandLine
from servable_lora.rules import EngineModel

if TYPE_CHECKING:
    from servable_lora.engines.record_files import Recorder


class Engine(NamedTuple):
    """The parts of one engine."""

    model: type[EngineModel]
    launcher: type[Launcher[Any]]
    client: ClientFactory | None = None
    known_errors: Sequence[KnownError] = ()
    recorder: "Callable[[], Recorder] | None" = None


class Registration(NamedTuple):
    key: str
    """It gives the flags `--KEY`, `--KEY-args` and `--KEY-python` their names."""
    name: str
    load: Callable[[], Engine]
    """Called on first use, so that a check for one engine does not wait for the imports of the others."""

    @property
    def key_variable(self) -> str:
        """The environment variable that holds a server's API key."""
        return f"{self.key.upper()}_API_KEY"


_REGISTERED: dict[str, Registration] = {}


def register(key: str, name: str, load: Callable[[], Engine]) -> None:
    _REGISTERED[key] = Registration(key, name, functools.cache(load))


def registered() -> list[Registration]:
    """Return all engines, the default one first."""
    return list(_REGISTERED.values())


def registration(key: str) -> Registration:
    return _REGISTERED[key]


def find(key: str) -> Engine:
    return _REGISTERED[key].load()


def newest(key: str) -> EngineModel:
    """Return the engine in the newest version of which there is a record."""
    model = find(key).model
    return model(model.releases.known[-1], "newest")


def command_lines_except(key: str) -> list[CommandLine]:
    return [engine.load().model.command_line for engine in registered() if engine.key != key]


def launcher_for(engine: EngineModel) -> Launcher[EngineModel]:
    return find(engine.key).launcher(engine)


def _import_engine(module: str) -> Engine:
    engine: Engine = importlib.import_module(module).ENGINE
    return engine


DEFAULT_KEY = "vllm"
"""The engine that is meant if neither the user nor the manifest names one."""

register("vllm", "vLLM", functools.partial(_import_engine, "servable_lora.engines.vllm.engine"))
register("sglang", "SGLang", functools.partial(_import_engine, "servable_lora.engines.sglang.engine"))
