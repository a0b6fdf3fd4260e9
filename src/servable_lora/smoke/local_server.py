"""Starting a server of our own."""

import functools
import secrets
import socket
import time
from collections.abc import Callable, Sequence

from servable_lora.artifacts.base_model import BaseModel
from servable_lora.engines.protocol import Engine, GpuChoice, Installation
from servable_lora.errors import NotRunError
from servable_lora.smoke import gpus
from servable_lora.smoke.children import SCRIPTS, Child, run_script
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
        self.engine, self.base = engine, (base.id, base.revision)
        port, key, choice, variables = _free_port(), secrets.token_urlsafe(), None, {}
        if not installation.is_cpu_build:
            choice = choose_gpus(engine, installation, base, smoke, seconds_left(), only_idle=only_idle_gpus)
            variables = _showing(choice.numbers or smoke.gpus)
        launch = engine.launch(installation, base, choice, port, key)
        self.in_float32 = launch.in_float32
        self.client = engine.connect(f"http://127.0.0.1:{port}", key, seconds_left, is_shared=False)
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


def choose_gpus(
    engine: Engine, installation: Installation, base: BaseModel, smoke: Smoke, seconds: float, *, only_idle: bool
) -> GpuChoice:
    heads = [base.settings.get(name) for name in ("num_attention_heads", "num_key_value_heads")]
    choose = functools.partial(
        gpus.choose,
        weights=base.parameters * (1 if base.quantization else 2),
        lora=engine.lora_bytes(base),
        heads=[count for count in heads if isinstance(count, int) and count > 0],
        count=engine.gpu_count if engine.gpu_count > 1 else None,
        share=smoke.gpu_memory,
    )
    cards = gpus.find()
    wanted = [card for card in cards if card.number in smoke.gpus] if smoke.gpus else gpus.visible(cards)
    if any(card.total for card in wanted) or (only_idle and not smoke.gpus):
        return choose(cards, named=smoke.gpus, only_idle=only_idle)
    # nvidia-smi does not show the memory of MIG slices, unified memory or AMD's GPUs. Asking torch takes some of it.
    script, what = SCRIPTS / "host.py", "Asking torch for the GPU's memory"
    memory = run_script(engine, installation.python, script, "memory", seconds, what, _showing(smoke.gpus))
    first = [gpus.Gpu(0, "", "", memory[1], memory[0], (0, 0), "")] if memory else []
    return choose(first, named=[0])._replace(numbers=())


def _showing(numbers: Sequence[int] | None) -> dict[str, str]:
    names = ",".join(map(str, numbers or ()))
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": names} if names else {}


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
