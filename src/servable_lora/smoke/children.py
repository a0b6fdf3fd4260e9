"""Child processes that end with us, and do not inherit the trainer's distributed settings."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from servable_lora.engines.choice import newest
from servable_lora.engines.diagnosis import explain_failure
from servable_lora.engines.protocol import Engine, Installation
from servable_lora.errors import NotRunError

SCRIPTS = Path(__file__).parent / "scripts"

_TRAINER_VARIABLES = re.compile(
    r"((LOCAL|GROUP|ROLE|NODE|CROSS)_)?(RANK|SIZE|WORLD_SIZE|NAME)|OMP_NUM_THREADS|TORCH_NCCL_ASYNC_ERROR_HANDLING"
    r"|(MASTER|TORCHELASTIC|ACCELERATE|FSDP|DEEPSPEED|DS|OMPI|PMI|PMIX)_.*"
)
_LOCAL_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "HF_HUB_DISABLE_TELEMETRY": "1"}


def watched(command: Sequence[str]) -> list[str]:
    """A command that runs this one, and ends it if we are killed. Start it in a new session."""
    return [sys.executable, "-I", "-S", str(SCRIPTS / "watchdog.py"), str(os.getpid()), *command]


class Child:
    def __init__(self, command: Sequence[str], variables: Mapping[str, str] | None = None) -> None:
        environment = {name: value for name, value in os.environ.items() if not _TRAINER_VARIABLES.fullmatch(name)}
        if command[0] != sys.executable:
            environment = {name: environment[name] for name in environment.keys() - {"PYTHONPATH", "PYTHONHOME"}}
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - `stop` closes it
        self.process = subprocess.Popen(
            watched(command),
            env={**environment, **_LOCAL_ONLY, **(variables or {})},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def failure(self, engine: Engine, what: str) -> NotRunError:
        """`what` went wrong, for the reason that the child's output gives."""
        self._log.seek(0)
        return explain_failure(engine.known_errors, what, self._log.read().decode(errors="replace"))

    def stop(self) -> None:
        try:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(self.process.pid, signal.SIGTERM)
                self.process.wait(10)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self._log.close()


def run_script(
    engine: Engine,
    python: str,
    script: Path,
    request: object,
    timeout: float,
    what: str,
    variables: Mapping[str, str] | None = None,
) -> Any:
    """Give a script its request, and wait for its reply."""
    with tempfile.TemporaryDirectory() as folder:
        question, answer = Path(folder, "request.json"), Path(folder, "reply.json")
        question.write_text(json.dumps(request))
        child = Child([python, str(script), str(question), str(answer)], variables)
        try:
            child.process.wait(timeout)
            return json.loads(answer.read_text())
        except subprocess.TimeoutExpired:
            raise NotRunError(f"{what} took more than {timeout:.3g} s.", "Set a longer timeout.") from None
        except (OSError, ValueError):
            raise child.failure(engine, f"{what} failed") from None
        finally:
            child.stop()


@cache
def find_installation(python: str, key: str = "vllm") -> Installation:
    """Without importing the engine, which takes many seconds."""
    engine = newest(key)
    found = run_script(engine, python, SCRIPTS / "host.py", "packages", 60, "Asking the interpreter for its packages")
    if name := next((name for name in engine.distributions if name in found), None):
        return Installation(python, name, found[name], key == "sglang" and "+cpu" in found.get("torch", ""))
    which = "The Python that runs servable-lora" if python == sys.executable else "The given Python"
    argument = "python" if key == "vllm" else f"{key}_python"
    raise NotRunError(
        f"{which} does not have {engine.name}.",
        f"Pass a Python that has {engine.name} with --{key}-python (in a program, Smoke({argument}=...)).",
    )
