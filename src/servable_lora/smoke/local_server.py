"""Starting a server of our own."""

import functools
import secrets
import socket
import time
from collections.abc import Sequence

from servable_lora.artifacts.base_model import BaseModel
from servable_lora.engines import registry
from servable_lora.engines.choice import EngineChoices
from servable_lora.engines.launcher import GpuChoice, Installation
from servable_lora.errors import NotRunError
from servable_lora.rules import EngineModel
from servable_lora.smoke import gpus
from servable_lora.smoke.children import SCRIPTS, Child, run_script
from servable_lora.smoke.server_session import Clock, ServerSession
from servable_lora.smoke.settings import Smoke


class LocalServer:
    """A server that listens on a free port of 127.0.0.1, and accepts only a key that nobody else knows."""

    def __init__(
        self,
        engine: EngineModel,
        installation: Installation,
        base: BaseModel,
        smoke: Smoke,
        clock: Clock,
        *,
        only_idle_gpus: bool,
    ) -> None:
        self.engine = engine
        self._base = base
        port = _free_port()
        key = secrets.token_urlsafe()

        chosen_gpus = None
        variables = {}
        if not installation.is_cpu_build:
            seconds = clock.seconds_left()
            chosen_gpus = choose_gpus(engine, installation, base, smoke, seconds, only_idle=only_idle_gpus)
            variables = _showing(chosen_gpus.numbers or smoke.gpus)
        launch = registry.launcher_for(engine).launch(installation, base, chosen_gpus, port, key)
        self.in_float32 = launch.in_float32

        make_client = registry.find(engine.key).client
        assert make_client is not None, "an engine that can be launched has a client"
        self.session = ServerSession(f"http://127.0.0.1:{port}", EngineChoices().including(engine.key), clock)
        client = make_client(self.session.url, key, clock.seconds_left, is_shared=False)
        self.session.use_own_server(client, installation.version)
        self.child = Child(launch.command, launch.variables | variables)

    def is_for(self, engine: EngineModel, base: BaseModel) -> bool:
        has_same_base = (base.id, base.revision) == (self._base.id, self._base.revision)
        return has_same_base and engine.key == self.engine.key and engine.args == self.engine.args

    def wait_until_ready(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self.child.process.poll() is None:
            if self.session.client.is_healthy():
                return
            if time.monotonic() > deadline:
                raise NotRunError(f"{self.engine.name} did not start within {timeout:.3g} s.", "Set a longer timeout.")
            time.sleep(0.2)
        raise self.child.failure(self.engine, f"{self.engine.name} did not start")


def choose_gpus(
    engine: EngineModel, installation: Installation, base: BaseModel, smoke: Smoke, seconds: float, *, only_idle: bool
) -> GpuChoice:
    heads = [base.settings.get(name) for name in ("num_attention_heads", "num_key_value_heads")]
    gpu_count = None
    if engine.flags and engine.flags.gpu_count > 1:
        gpu_count = engine.flags.gpu_count
    bytes_per_weight = 1 if base.quantization else 2
    choose = functools.partial(
        gpus.choose,
        weights=base.parameters * bytes_per_weight,
        lora=registry.launcher_for(engine).lora_bytes(base),
        heads=[count for count in heads if isinstance(count, int) and count > 0],
        count=gpu_count,
        share=smoke.gpu_memory,
    )

    cards = gpus.find()
    if smoke.gpus:
        wanted = [card for card in cards if card.number in smoke.gpus]
    else:
        wanted = gpus.visible(cards)
    shows_memory = any(card.total for card in wanted)
    must_find_idle = only_idle and not smoke.gpus
    if shows_memory or must_find_idle:
        return choose(cards, named=smoke.gpus, only_idle=only_idle)

    # nvidia-smi does not show the memory of MIG slices, unified memory or AMD's GPUs. Asking torch takes some of it.
    script = SCRIPTS / "host.py"
    what = "Asking torch for the GPU's memory"
    memory = run_script(engine, installation.python, script, "memory", seconds, what, _showing(smoke.gpus))
    first = []
    if memory:
        free, total = memory
        first.append(gpus.Gpu(number=0, uuid="", name="", total=total, free=free, capability=(0, 0), driver=""))
    return choose(first, named=[0])._replace(numbers=())


def _showing(numbers: Sequence[int] | None) -> dict[str, str]:
    """Return the environment variables that show a process only these GPUs."""
    if not numbers:
        return {}
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(map(str, numbers))}


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
