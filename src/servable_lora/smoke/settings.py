"""How to smoke-test."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal
from urllib.parse import urlsplit

from servable_lora.errors import UsageError
from servable_lora.text import choices_hint


@dataclass(frozen=True)
class Smoke:
    """A test of the adapter in a real vLLM or SGLang.

    Args:
        level: `loader` loads it into a model without weights, `engine` starts a server, and a URL uses a running one.
        at: In the callback, whether to test once training has ended, or in the background after each save.
        python: The interpreter that has vLLM. By default this one.
        devices: The GPUs for the engine, as `nvidia-smi` numbers them. By default, those with the most free memory.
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
            raise UsageError(f"That is not a smoke level. {choices} A server's key goes in VLLM_API_KEY.")
        if self.at not in ("end", "save"):
            raise UsageError(f"at cannot be {self.at!r}. {choices_hint(str(self.at), ['end', 'save'])}")
        if self.gpu_memory is not None and not (isinstance(self.gpu_memory, int | float) and 0 < self.gpu_memory <= 1):
            raise UsageError(f"gpu_memory is {self.gpu_memory!r}. It must be a share above 0 and up to 1.")
        check_timeout(self.timeout)
        find_python(self.python), find_python(self.sglang_python)
        _numbers(self.devices)

    @property
    def kind(self) -> Literal["loader", "engine", "server"]:
        return "loader" if self.level == "loader" else "engine" if self.level == "engine" else "server"

    def python_for(self, engine: str) -> str:
        return find_python((engine == "sglang" and self.sglang_python) or self.python)

    @property
    def gpus(self) -> tuple[int, ...] | None:
        return _numbers(self.devices)


def as_smoke(value: Smoke | str | None) -> Smoke | None:
    return value if value is None or isinstance(value, Smoke) else Smoke(value)


def check_timeout(timeout: float) -> None:
    if not (isinstance(timeout, int | float) and 0 < timeout < 10**7):
        raise UsageError(f"timeout is {timeout!r}. It must be a positive number of seconds.")


def find_python(python: str | os.PathLike[str] | None) -> str:
    """The interpreter's path, with links kept, since those are what make a virtual environment."""
    if python is None:
        return sys.executable
    if isinstance(python, str | os.PathLike) and (found := shutil.which(os.path.expanduser(python))):  # noqa: PTH111
        return os.path.abspath(found)  # noqa: PTH100
    raise UsageError(
        f"{python} is not a program. Pass the path of the Python with the engine, such as venv/bin/python."
    )


def is_url(text: object) -> bool:
    try:
        parts = urlsplit(text) if isinstance(text, str) else None
        return bool(
            parts and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username
        )
    except ValueError:
        return False


def _numbers(devices: Sequence[int] | str | int | None) -> tuple[int, ...] | None:
    if devices is None:
        return None
    words = [str(each).strip() for each in (devices if isinstance(devices, list | tuple) else str(devices).split(","))]
    if not words or not all(word.isdecimal() for word in words):
        raise UsageError(f"devices is {devices!r}. It must be GPU numbers, such as 0,1.")
    return tuple(dict.fromkeys(map(int, words)))
