"""Running a `vllm serve` command on the CPU build of vLLM, for the demo and the tests."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CPU_FLAGS = (
    "--dtype float32 --enforce-eager --max-model-len 256 --max-num-batched-tokens 256 --max-num-seqs 4 "
    "--kv-cache-memory-bytes 134217728 --gpu-memory-utilization 0.1"
)
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
START_SECONDS = 600


class NotStartedError(RuntimeError):
    pass


@dataclass
class Server:
    port: int
    health_route: str = "/health"

    def request(self, route: str, **body: Any) -> str:
        data = json.dumps(body).encode() if body else None
        url = f"http://127.0.0.1:{self.port}{route}"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(urllib.request.Request(url, data, {"Content-Type": "application/json"}), timeout=300) as reply:
            return reply.read().decode()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def serving(python: Path, argv: Sequence[str], *, cwd: Path, log: Path, **variables: str) -> Iterator[Server]:
    """Start the server that `argv` describes, on a free loopback port, and stop it afterwards."""
    _vllm, _serve, model, *flags = argv
    server = Server(free_port())
    # This build lacks the package metadata that the `vllm` command reads, so its server module is run directly.
    command = [python.absolute(), "-m", "vllm.entrypoints.launchers.api_server.entry", "--model", model]
    command += [*CPU_FLAGS.split(), *flags, "--host", "127.0.0.1", "--port", str(server.port)]
    with running(command, server, cwd=cwd, log=log, **variables):
        yield server


@contextlib.contextmanager
def running(command: Sequence[Any], server: Server, *, cwd: Path, log: Path, **variables: str) -> Iterator[None]:
    environment = os.environ | ENVIRONMENT | variables
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=cwd, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        _wait_until_healthy(server, process, log)
        yield
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # the engine and its workers
        process.wait()


def _wait_until_healthy(server: Server, process: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            server.request(server.health_route)
            return
        time.sleep(0.5)
    raise NotStartedError(f"The server did not start. The end of {log}:\n{log.read_text()[-3000:]}")
