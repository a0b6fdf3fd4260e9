"""Starting a server of our own."""

import contextlib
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
            variables = _showing(chosen_gpus.numbers) or _showing_named(smoke.gpus)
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
    launcher = registry.launcher_for(engine)
    fit = functools.partial(
        gpus.choose,
        weights=weight_bytes(engine, base),
        lora=launcher.lora_bytes(base),
        offloaded=_offloaded_bytes(engine),
        even=launcher.needs_even_memory,
        heads=[count for count in heads if isinstance(count, int) and count > 0],
        count=gpu_count,
        share=smoke.gpu_memory,
    )

    cards = gpus.find()
    if smoke.gpus:
        wanted = gpus.with_numbers(cards, smoke.gpus)
    else:
        wanted = gpus.visible(cards)
    shows_memory = any(card.total for card in wanted)
    must_find_idle = only_idle and not smoke.gpus
    if shows_memory or must_find_idle:
        return fit(gpus.allowed(cards, smoke.gpus, only_idle=only_idle), use_all=bool(smoke.gpus))

    # nvidia-smi does not show the memory of MIG slices, unified memory or AMD's GPUs. Asking torch takes some of it.
    script = SCRIPTS / "host.py"
    what = "Asking torch for the GPU's memory"
    memory = run_script(engine, installation.python, script, "memory", seconds, what, _showing_named(smoke.gpus))
    first = []
    if memory:
        free, total = memory
        first.append(gpus.Gpu(number=0, uuid="", name="", total=total, free=free, capability=(0, 0), driver=""))
    return fit(first)._replace(numbers=())


def weight_bytes(engine: EngineModel, base: BaseModel) -> float:
    """Return the GPU memory that the model's weights take, as its files or the server's flags quantize them."""
    if base.quantization:
        return base.stored_bytes or base.parameters

    usual = 4 if engine.flags and engine.flags.dtype == "float32" else 2
    method = engine.quantization
    if method is None:
        return usual * base.parameters

    embeddings = 2 * (base.vocab_size or 0) * base.settings.get("hidden_size", 0)  # which stay as they are
    embeddings = min(embeddings, base.parameters)
    is_four_bit = method == "bitsandbytes" or "4" in method
    per_weight = 0.5625 if is_four_bit else 1  # with the scales
    return float(usual * embeddings + per_weight * (base.parameters - embeddings))


def _offloaded_bytes(engine: EngineModel) -> float:
    given = engine.flags.value("--cpu-offload-gb") if engine.flags else None
    with contextlib.suppress(ValueError):  # the engine refuses that itself
        return float(given or 0) * gpus.GIB
    return 0


def _showing_named(numbers: Sequence[int] | None) -> dict[str, str]:
    """Return the variable that shows a process only these of our GPUs, where `nvidia-smi` does not know them."""
    if not numbers:
        return {}
    names = gpus.visible_names() or []
    entries = [names[number] if number < len(names) else str(number) for number in numbers]
    return {"CUDA_VISIBLE_DEVICES": ",".join(entries)}


def _showing(numbers: Sequence[int]) -> dict[str, str]:
    """Return the environment variables that show a process only the GPUs with these numbers of `nvidia-smi`."""
    if not numbers:
        return {}
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(map(str, numbers))}


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
