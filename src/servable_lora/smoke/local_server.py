"""Starting a server of our own."""

import secrets
import socket
import time
from collections.abc import Callable

from servable_lora.artifacts.base_model import BaseModel
from servable_lora.engines.protocol import Engine, Installation
from servable_lora.errors import NotRunError
from servable_lora.smoke import gpus
from servable_lora.smoke.children import Child
from servable_lora.smoke.settings import Smoke


class LocalServer:
    """It listens on a free port of 127.0.0.1, and accepts only a key that nobody else knows."""

    def __init__(
        self,
        engine: Engine,
        installation: Installation,
        base: BaseModel,
        smoke: Smoke,
        seconds_left: Callable[[], float],
        *,
        only_idle_gpus: bool,
    ) -> None:
        self.engine, self.base_id = engine, base.id
        port, key, choice, variables = _free_port(), secrets.token_urlsafe(), None, {}
        if not installation.is_cpu_build:
            choice = gpus.choose(
                gpus.find(),
                base.parameters * (1 if base.quantization else 2),
                count=engine.gpu_count if engine.gpu_count > 1 else None,
                named=smoke.gpus,
                share=smoke.gpu_memory,
                only_idle=only_idle_gpus,
            )
            variables = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(map(str, choice.numbers))}
        launch = engine.launch(installation, base, choice, port, key)
        self.in_float32 = launch.in_float32
        self.client = engine.connect(f"http://127.0.0.1:{port}", key, seconds_left)
        self.child = Child(launch.command, launch.variables | variables)

    def wait_until_ready(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self.child.process.poll() is None:
            if self.client.is_healthy():
                return
            if time.monotonic() > deadline:
                raise NotRunError(f"{self.engine.name} did not start within {timeout:.3g} s.", "Set a longer timeout.")
            time.sleep(0.2)
        raise self.child.failure(self.engine, f"{self.engine.name} did not start")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
