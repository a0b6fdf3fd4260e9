"""How SGLang is set up for a smoke test."""

from collections.abc import Sequence
from pathlib import Path

from servable_lora.artifacts.base_model import BaseModel
from servable_lora.engines.command_parts import base_and_flags
from servable_lora.engines.launcher import GpuChoice, Installation, Launch
from servable_lora.engines.sglang import command
from servable_lora.engines.sglang.behaviour import Sglang
from servable_lora.formats.command_line import without
from servable_lora.rules import Check

# A smoke test leaves out the given flags that say where a server listens, what it serves and how much memory it takes.
_REPLACED = (
    "--host",
    "--port",
    "--ssl-",
    "--fastapi-root-path",
    "--nccl-port",
    "--dist-init-addr",
    "--nnodes",
    "--node-rank",
    "--lora-paths",
    "--served-model-name",
    "--dp-size",
    "--tokenizer-worker-num",
    "--base-gpu-id",
    "--gpu-id-step",
    "--mem-fraction-static",
    "--max-total-tokens",
    "--max-running-requests",
    "--grpc-",
    "--otlp-",
    "--enable-trace",
)
_SMALL = [
    "--disable-decode-cuda-graph",
    "--disable-prefill-cuda-graph",
    "--skip-server-warmup",
    "--sleep-on-idle",
    "--max-total-tokens",
    "16384",  # a sliding window has to fit in
    "--max-running-requests",
    "4",
]
_ON_A_CPU = [
    "--device",
    "cpu",
    "--attention-backend",
    "torch_native",
    "--sampling-backend",
    "pytorch",
    "--lora-backend",
    "torch_native",
    "--disable-overlap-schedule",
]
_SLOTS = 8  # the default of --max-device-loras


def flags_for(sglang: Sglang, checks: Sequence[Check]) -> list[str]:
    """Return the flags for a smoke test of these adapters.

    The adapters are loaded after the start, so the server cannot take the rank and the modules from them.
    """
    flags = sglang.flags
    if flags is None:
        return command.required_flags(sglang, checks)

    argv = [*flags.argv, "--enable-lora"]
    if not flags.max_lora_rank:
        argv += ["--max-lora-rank", str(max(check.config.r for check in checks))]
    if not flags.target_modules:
        argv += ["--lora-target-modules", *command.target_words(sglang, checks)]
    return argv


def lora_bytes(sglang: Sglang, base: BaseModel) -> int:
    """Return the most GPU memory that SGLang sets aside for adapters.

    At most, every layer and expert gets 16-bit slots of the highest rank (srt/lora/mem_pool.py).
    """
    flags = sglang.flags
    if flags is None or not flags.max_lora_rank:
        return 0

    layer_widths = sum(sum(size) for size in base.modules.values() if isinstance(size, tuple))
    expert_widths = sum(3 * experts.count * sum(experts.shape or ()) for experts in base.experts.values())
    return 2 * _SLOTS * flags.max_lora_rank * (layer_widths + expert_widths)


def launch(
    sglang: Sglang, installation: Installation, base: BaseModel, gpus: GpuChoice | None, port: int, key: str
) -> Launch:
    flags = sglang.flags
    assert flags is not None
    argv = [*without(flags.argv, _REPLACED), *_SMALL, "--host", "127.0.0.1", "--port", str(port)]
    variables = {"SGLANG_HOST_IP": "127.0.0.1", "SGLANG_API_KEY": key, **installation.variables}

    in_float32 = flags.dtype == "float32"
    if gpus is None:
        argv += _ON_A_CPU
        if flags.dtype == "auto":
            argv += ["--dtype", "float32"]
            in_float32 = True
        variables["SGLANG_USE_CPU_ENGINE"] = "1"
    else:
        if flags.tensor_parallel * flags.pipeline_parallel == 1:
            argv += ["--tp-size", str(len(gpus.numbers) or 1)]
        argv += ["--mem-fraction-static", str(gpus.share_of_free)]

    script = Path(__file__).parent / "scripts/private_server.py"
    model, argv = base_and_flags(base, argv, portable=False)
    return Launch([installation.python, str(script), "--model-path", model, *argv], variables, in_float32)
