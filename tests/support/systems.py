"""The real systems that tests start: other environments, and ranks."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from examples.cpu_vllm import free_port

ROOT = Path(__file__).parents[2]
RANK_ENVIRONMENT = {
    "DS_ACCELERATOR": "cpu",
    "ACCELERATE_TORCH_DEVICE": "cpu",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "PYTHONWARNINGS": "ignore::FutureWarning",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
}


def python_of(environment):
    """`make newest` sets VENVS to a folder of environments that stand in for some of the pinned ones."""
    python = ROOT / os.environ.get("VENVS", ".venvs") / environment / "bin" / "python"
    python = python if python.exists() else ROOT / ".venvs" / environment / "bin" / "python"
    assert python.exists(), f"The {environment} environment is missing. `make test` builds it."
    return python


def program(name, folder="programs"):
    path = ROOT / ".venvs" / folder / "bin" / name
    assert path.exists(), f"{name} is missing. `make test` installs it."
    return path


def start(command, log, **environment):
    with log.open("w") as output:
        return subprocess.Popen(
            [str(word) for word in command],
            cwd=ROOT,
            env=os.environ | RANK_ENVIRONMENT | environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def finish(process, log, *, succeeds=True, seconds=1800):
    """Wait for the process. One that hangs is stopped, with its ranks, and fails the test."""
    try:
        code = process.wait(seconds)
    except subprocess.TimeoutExpired:
        raise AssertionError(f"It hung:\n{log.read_text()[-6000:]}") from None
    finally:
        stop(process)
    assert (code == 0) == succeeds, log.read_text()[-6000:]


def stop(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGTERM)  # torchrun passes it on
        process.wait()


def torchrun(environment, ranks, port=None):
    options = ["--nproc-per-node", ranks, "--master-addr", "127.0.0.1", "--master-port", port or free_port()]
    return [python_of(environment) if environment else sys.executable, "-m", "torch.distributed.run", *options]


def processes_with(variable):
    """The ids of the running processes whose environment has this `NAME=value`."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            found += [int(path.parent.name)] * (variable.encode() in path.read_bytes().split(b"\0"))
    return found


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
