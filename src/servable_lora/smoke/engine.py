"""Starting a vLLM server of our own."""

import contextlib
import secrets
import socket
import time
from collections.abc import Sequence

from servable_lora.model.base import BaseModel
from servable_lora.smoke import gpus
from servable_lora.smoke.children import Child, Installation, NotRunError
from servable_lora.smoke.client import RefusedError, Server
from servable_lora.smoke.options import Smoke
from servable_lora.target.flags import ServerFlags, without

# Of a given server's flags, those that say where it listens, what it serves and how much memory it takes.
_REPLACED = (
    *("--host", "--port", "--uds", "--root-path", "--ssl-", "--api-server-count", "-asc", "--headless"),
    *("--lora-modules", "--served-model-name", "--data-parallel-", "-dp", "--nnodes", "--node-rank", "--master-"),
    *("--distributed-executor-backend", "--kv-transfer-config", "--kv-events-config", "--otlp-traces-endpoint"),
    *("--max-model-len", "--max-num-seqs", "--max-num-batched-tokens"),
    *("--gpu-memory-utilization", "--kv-cache-memory-bytes", "--device-ids", "--max-num-active-seqs"),
    *("--grpc", "-n", "-r"),
)
_SMALL = ["--enforce-eager", "--max-model-len", "256", "--max-num-seqs", "4"]
_ON_A_CPU = ["--kv-cache-memory-bytes", str(1 << 29), "--gpu-memory-utilization", "0.1"]


class Engine:
    """It listens on a free loopback port, and takes only a key that nobody else knows."""

    def __init__(
        self, vllm: Installation, base: BaseModel, flags: ServerFlags, smoke: Smoke, *, only_idle: bool
    ) -> None:
        port, key = _free_port(), secrets.token_urlsafe()
        argv = [*without(flags.argv, _REPLACED), *_SMALL, "--host", "127.0.0.1", "--port", str(port)]
        variables = {"VLLM_API_KEY": key, "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        if (base.architecture or "").endswith("ForCausalLM") or flags.language_model_only:
            argv += ["--max-num-batched-tokens", "256"]
        self.in_float32 = flags.dtype in ("float32", "float") or (vllm.is_cpu_build and flags.dtype == "auto")
        if vllm.is_cpu_build:
            argv += [*_ON_A_CPU, *(["--dtype", "float32"] if flags.dtype == "auto" else [])]
        else:
            more, devices = _on_gpus(base, flags, smoke, only_idle)
            argv += more
            variables |= {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(map(str, devices))}
        self.server = Server(f"http://127.0.0.1:{port}", key, smoke.timeout)
        self.child = Child(vllm.command(base.id, argv), variables)

    @property
    def is_healthy(self) -> bool:
        with contextlib.suppress(NotRunError, RefusedError):
            self.server.request("/health", timeout=5)
            return True
        return False

    def wait_until_ready(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self.child.process.poll() is None:
            if self.is_healthy:
                return
            if time.monotonic() > deadline:
                raise NotRunError(f"vLLM did not start within {timeout:g} s.", "Give it a longer timeout.")
            time.sleep(0.2)
        raise self.child.failure("vLLM did not start")


def _on_gpus(base: BaseModel, flags: ServerFlags, smoke: Smoke, only_idle: bool) -> tuple[list[str], Sequence[int]]:
    asked = flags.tensor_parallel * flags.pipeline_parallel
    choice = gpus.choose(
        gpus.find(),
        base.parameters * (1 if base.quantization else 2),
        count=asked if asked > 1 else None,
        named=smoke.gpus,
        share=smoke.gpu_memory,
        only_idle=only_idle,
    )
    parallel = ["--tensor-parallel-size", str(len(choice.numbers))] if asked == 1 else []
    return [*parallel, "--gpu-memory-utilization", str(choice.share)], choice.numbers


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
