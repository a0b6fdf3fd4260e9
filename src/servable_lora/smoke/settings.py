"""How to smoke-test."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, TypeGuard
from urllib.parse import urlsplit

from servable_lora.artifacts.evidence import SmokeLevel
from servable_lora.engines import registry
from servable_lora.errors import UsageError
from servable_lora.text import choices_hint


@dataclass(frozen=True)
class Smoke:
    """A test of the adapter in a real vLLM or SGLang.

    Args:
        level: `loader` loads it into a model without weights, `engine` starts a server, and a URL uses a running one.
        at: In the callback, whether to test once training has ended, or in the background after each save.
        python: The interpreter that has vLLM. By default this one.
        devices: The GPUs for the engine, by their numbers in this process. By default, those with the most free memory.
        gpu_memory: The share of each GPU that the engine may take. By default, what the model needs.
        timeout: The seconds that the engine gets to start, and for the test of each adapter.
        sglang_python: The interpreter that has SGLang. By default the same as `python`.
    """

    level: str
    _: KW_ONLY
    at: Literal["end", "save"] = "end"
    python: str | os.PathLike[str] | None = None
    devices: Sequence[int] | str | int | None = None
    gpu_memory: float | None = None
    timeout: float = 600
    sglang_python: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.level not in ("loader", "engine") and not is_url(self.level):
            choices = choices_hint(str(self.level), ["loader", "engine", "a URL such as http://127.0.0.1:8000"])
            raise UsageError(f"That is not a smoke level. {choices} A server's key goes in {_key_variable()}.")
        if self.at not in ("end", "save"):
            raise UsageError(f"at cannot be {self.at!r}. {choices_hint(str(self.at), ['end', 'save'])}")
        is_share = _is_number(self.gpu_memory) and 0 < self.gpu_memory <= 1
        if self.gpu_memory is not None and not is_share:
            raise UsageError(f"gpu_memory is {self.gpu_memory!r}. It must be a share above 0 and up to 1.")
        check_timeout(self.timeout)
        for python in self._pythons().values():
            find_python(python)
        _numbers(self.devices)

    @property
    def kind(self) -> SmokeLevel:
        if self.level == "loader":
            return "loader"
        if self.level == "engine":
            return "engine"
        return "server"

    @property
    def named_engines(self) -> list[str]:
        """The engines that are asked for by their Python. `python` alone is for whichever engine is tested."""
        pythons = self._pythons()
        if pythons.keys() == {registry.DEFAULT_KEY}:
            return []
        return list(pythons)

    def python_for(self, engine_key: str) -> str:
        return find_python(self._pythons().get(engine_key, self.python))

    @property
    def gpus(self) -> tuple[int, ...] | None:
        return _numbers(self.devices)

    def _pythons(self) -> dict[str, str | os.PathLike[str]]:
        given = {engine.key: getattr(self, python_argument(engine.key), None) for engine in registry.registered()}
        return {key: python for key, python in given.items() if python is not None}


def python_argument(engine_key: str) -> str:
    """Return the name of the argument of `Smoke` that gives this engine's Python."""
    if engine_key == registry.DEFAULT_KEY:
        return "python"
    return f"{engine_key}_python"


def as_smoke(value: Smoke | str | None) -> Smoke | None:
    if value is None or isinstance(value, Smoke):
        return value
    return Smoke(value)


def check_url(url: str) -> None:
    if not is_url(url):
        raise UsageError(f"A server's URL must look like http://127.0.0.1:8000. Its key goes in {_key_variable()}.")


def _key_variable() -> str:
    return registry.registration(registry.DEFAULT_KEY).key_variable


def _is_number(value: object) -> TypeGuard[float]:
    """A flag without a value arrives as True, which Python would take for 1."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def check_timeout(timeout: float) -> None:
    if not (_is_number(timeout) and 0 < timeout < 10**7):
        raise UsageError(f"timeout is {timeout!r}. It must be a positive number of seconds.")


def find_python(python: str | os.PathLike[str] | None) -> str:
    """Return the interpreter's absolute path. Links are kept, since those are what make a virtual environment."""
    if python is None:
        return sys.executable
    if isinstance(python, str | os.PathLike):
        found = shutil.which(os.path.expanduser(python))  # noqa: PTH111
        if found:
            return os.path.abspath(found)  # noqa: PTH100
    raise UsageError(
        f"{python} is not a program. Pass the path of the Python with the engine, such as venv/bin/python."
    )


def is_url(text: object) -> bool:
    if not isinstance(text, str):
        return False
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and not parts.username
    except ValueError:
        return False


def _numbers(devices: Sequence[int] | str | int | None) -> tuple[int, ...] | None:
    if devices is None:
        return None

    if isinstance(devices, list | tuple):
        words = [str(device).strip() for device in devices]
    else:
        words = [word.strip() for word in str(devices).split(",")]
    if not words or not all(word.isdecimal() for word in words):
        raise UsageError(f"devices is {devices!r}. It must be GPU numbers, such as 0,1.")
    return tuple(dict.fromkeys(map(int, words)))
