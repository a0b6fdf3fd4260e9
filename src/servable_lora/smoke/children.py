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

from servable_lora.engines import registry
from servable_lora.engines.diagnosis import explain_failure
from servable_lora.engines.launcher import Installation
from servable_lora.errors import NotRunError
from servable_lora.rules import EngineModel
from servable_lora.smoke.settings import python_argument

SCRIPTS = Path(__file__).parent / "scripts"

_TRAINER_VARIABLES = re.compile(
    r"((LOCAL|GROUP|ROLE|NODE|CROSS)_)?(RANK|SIZE|WORLD_SIZE|NAME)|OMP_NUM_THREADS|TORCH_NCCL_ASYNC_ERROR_HANDLING"
    r"|(MASTER|TORCHELASTIC|ACCELERATE|FSDP|DEEPSPEED|DS|OMPI|PMI|PMIX)_.*"
)
_LOCAL_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "HF_HUB_DISABLE_TELEMETRY": "1"}


def watched(command: Sequence[str]) -> list[str]:
    """Return a command that runs `command`, and ends it if this process is killed. Start it in a new session."""
    return [sys.executable, "-I", "-S", str(SCRIPTS / "watchdog.py"), str(os.getpid()), *command]


def kill_group(process: "subprocess.Popen[bytes]") -> None:
    """Kill whatever is left of a process that was started in a new session, and of its children."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


class Child:
    def __init__(
        self, command: Sequence[str], variables: Mapping[str, str] | None = None, stdin: int = subprocess.DEVNULL
    ) -> None:
        environment = {name: value for name, value in os.environ.items() if not _TRAINER_VARIABLES.fullmatch(name)}
        if command[0] != sys.executable:
            environment.pop("PYTHONPATH", None)
            environment.pop("PYTHONHOME", None)

        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - `stop` closes it
        self.process = subprocess.Popen(
            watched(command),
            env={**environment, **_LOCAL_ONLY, **(variables or {})},
            stdin=stdin,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def failure(self, engine: EngineModel, what: str) -> NotRunError:
        """Return an error that says `what` went wrong, with the reason that the child's output gives."""
        self._log.seek(0)
        output = self._log.read().decode(errors="replace")
        return explain_failure(registry.find(engine.key).known_errors, what, output)

    def stop(self) -> None:
        try:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(self.process.pid, signal.SIGTERM)
                self.process.wait(10)
        finally:
            kill_group(self.process)
            self.process.wait()
            self._log.close()


def run_script(
    engine: EngineModel,
    python: str,
    script: Path,
    request: object,
    timeout: float,
    what: str,
    variables: Mapping[str, str] | None = None,
) -> Any:
    """Give a script its request, and wait for its reply."""
    with tempfile.TemporaryDirectory() as folder:
        request_file = Path(folder, "request.json")
        reply_file = Path(folder, "reply.json")
        request_file.write_text(json.dumps(request))

        child = Child([python, str(script), str(request_file), str(reply_file)], variables)
        try:
            child.process.wait(timeout)
            return json.loads(reply_file.read_text())
        except subprocess.TimeoutExpired:
            raise NotRunError(f"{what} took more than {timeout:.3g} s.", "Set a longer timeout.") from None
        except (OSError, ValueError):
            raise child.failure(engine, f"{what} failed") from None
        finally:
            child.stop()


@cache
def find_installation(python: str, key: str = registry.DEFAULT_KEY) -> Installation:
    """Return the interpreter's installation of an engine. It does not import the engine, which takes many seconds."""
    engine = registry.newest(key)
    launcher = registry.launcher_for(engine)
    what = "Asking the interpreter for its packages"
    versions = run_script(engine, python, SCRIPTS / "host.py", [*launcher.distributions, "torch"], 60, what)
    for name in launcher.distributions:
        if name in versions:
            lacks_gpu_torch = launcher.follows_torch_build and "+cpu" in versions.get("torch", "")
            return Installation(python, name, versions[name], lacks_gpu_torch)

    which = "The Python that runs servable-lora" if python == sys.executable else "The given Python"
    raise NotRunError(
        f"{which} does not have {engine.name}.",
        f"Pass a Python that has {engine.name} with --{key}-python (in a program, Smoke({python_argument(key)}=...)).",
    )
