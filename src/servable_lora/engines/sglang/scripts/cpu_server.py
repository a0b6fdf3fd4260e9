"""Running real SGLang servers on a CPU, and reading their log-probabilities for a fixed list of tokens."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import psutil
import torch

TOKENS = [1, *range(40, 250, 7)]
VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
    "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",
    "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",
    "TRITON_INTERPRET": "1",
}
_FLAGS = """
    --device cpu --dtype float32 --attention-backend torch_native --sampling-backend pytorch --lora-backend torch_native
    --max-total-tokens 16384 --disable-overlap-schedule --disable-decode-cuda-graph --disable-prefill-cuda-graph
    --skip-server-warmup --sleep-on-idle --host 127.0.0.1
""".split()  # noqa: SIM905
_START_SECONDS = 300


class NotStartedError(Exception):
    """The server did not start. The message is the end of its log."""


class Launcher(NamedTuple):
    """A running `forks.py`."""

    requests: IO[str] | None
    replies: IO[str]
    installation: dict[str, Any]

    def fork(self, **request: object) -> psutil.Process:
        print(json.dumps(request), file=self.requests, flush=True)
        pid = int(self.replies.readline())
        return psutil.Process(pid)


@contextlib.contextmanager
def launcher(python: str, log: IO[str] | None = None) -> Iterator[Launcher]:
    reading, writing = os.pipe()
    command = [python, str(Path(__file__).with_name("forks.py")), str(writing)]
    streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "pass_fds": [writing]}
    with (
        os.fdopen(reading) as replies,
        subprocess.Popen(command, env=os.environ | VARIABLES, text=True, **streams) as process,
    ):
        os.close(writing)
        try:
            installation = replies.readline()
            if not installation:
                sys.exit("SGLang could not be imported.")
            yield Launcher(process.stdin, replies, json.loads(installation))
        finally:
            process.terminate()


class Server:
    """An SGLang server that can be started again, since a bad adapter crashes it."""

    key = secrets.token_hex()

    def __init__(self, launcher: Launcher, base: str, flags: Sequence[str], cwd: Path) -> None:
        self.base = base
        self.log = cwd / f"sglang-{uuid.uuid4().hex[:8]}.log"
        self.last_words = ""  # the log at the time of the last crash
        self._launcher = launcher
        self._cwd = cwd
        self._process: psutil.Process | None = None
        self._flags = ["--model-path", base, *_FLAGS, "--admin-api-key", self.key, *flags]
        if "vision_config" in Path(cwd, base, "config.json").read_text():
            self._flags.append("--disable-multimodal")

    @contextlib.contextmanager
    def running(self) -> Iterator["Server"]:
        try:
            self.start()
            yield self
        finally:
            self.stop()

    def start(self) -> None:
        self.stop()
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        self.url = f"http://127.0.0.1:{port}"

        deadline = time.monotonic() + _START_SECONDS
        variables = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self._cwd}/store-{uuid.uuid4().hex}"}
        flags = [*self._flags, "--port", port]
        process = self._launcher.fork(flags=flags, log=str(self.log), cwd=str(self._cwd), variables=variables)
        self._process = process

        while not self.is_healthy():
            if not process.is_running() or time.monotonic() > deadline:
                raise NotStartedError(self.log.read_text()[-9000:])
            time.sleep(0.05)

    def stop(self) -> None:
        process = self._process
        if process is None:
            return
        self._process = None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    def request(self, route: str, seconds: float = 120, **body: object) -> Any:
        return json.loads(self.text_of(route, seconds, **body) or "null")

    def text_of(self, route: str, seconds: float = 120, **body: object) -> str:
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"}
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(self.url + route, data, headers)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=seconds) as reply:
            return str(reply.read(), "utf-8")

    def is_healthy(self) -> bool:
        try:
            return self.request("/health", 5) is None
        except OSError:
            return False

    def load(self, folder: Path, name: str | None = None) -> str:
        name = name or uuid.uuid4().hex
        self.request("/load_lora_adapter", lora_name=name, lora_path=str(folder))
        return name

    def log_probabilities(self, name: str | None = None) -> torch.Tensor:
        request: dict[str, Any] = {"input_ids": TOKENS, "return_logprob": True, "logprob_start_len": 0}
        reply = self.request("/generate", **request, lora_path=name, sampling_params={"max_new_tokens": 1})
        values = [value for value, *_ in reply["meta_info"]["input_token_logprobs"][1:]]
        return torch.tensor([torch.nan if value is None else value for value in values])

    def outcome(self, folder: Path) -> torch.Tensor | str:
        """Return the adapter's log-probabilities, or `rejected` or `crashes`. The server is always left running."""
        try:
            name = self.load(folder)
        except urllib.error.HTTPError:
            return "rejected"

        try:
            values = self.log_probabilities(name)
            self.request("/unload_lora_adapter", lora_name=name)
        except OSError:
            self.last_words = self.log.read_text()
            self.start()
            return "crashes"

        if not values.isfinite().all():  # such values can stay in the cache
            self.start()
        return values
