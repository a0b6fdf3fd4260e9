"""How vLLM is set up for a smoke test."""

from collections.abc import Sequence
from pathlib import Path

from servable_lora.artifacts import keys
from servable_lora.artifacts.base_lookup import local_folder
from servable_lora.artifacts.base_model import BaseModel
from servable_lora.engines.command_parts import base_and_flags
from servable_lora.engines.launcher import GpuChoice, Installation, Launch
from servable_lora.engines.vllm import command
from servable_lora.engines.vllm.behaviour import Vllm
from servable_lora.engines.vllm.flags import ServerFlags
from servable_lora.formats.command_line import without
from servable_lora.rules import Check

# A smoke test leaves out the given flags that say where a server listens, what it serves and how much memory it takes.
_REPLACED = (
    "--host",
    "--port",
    "--uds",
    "--root-path",
    "--ssl-",
    "--api-server-count",
    "-asc",
    "--headless",
    "--lora-modules",
    "--served-model-name",
    "--data-parallel-",
    "-dp",
    "--nnodes",
    "--node-rank",
    "--master-",
    "--distributed-executor-backend",
    "--kv-transfer-config",
    "--kv-events-config",
    "--otlp-traces-endpoint",
    "--max-model-len",
    "--max-num-seqs",
    "--max-num-batched-tokens",
    "--gpu-memory-utilization",
    "--kv-cache-memory-bytes",
    "--device-ids",
    "--max-num-active-seqs",
    "--grpc",
    "-n",
    "-r",
    "--logprobs-mode",
)
_SMALL = ["--enforce-eager", "--max-num-seqs", "4"]
_ON_A_CPU = ["--kv-cache-memory-bytes", str(1 << 29), "--gpu-memory-utilization", "0.1"]
_VARIABLES = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}


def flags_for(vllm: Vllm, checks: Sequence[Check]) -> list[str]:
    if vllm.flags:
        return list(vllm.flags.argv)

    layout = checks[0].layers.layout
    argv = command.required_flags(vllm, checks)
    needs_towers = any(_has_tower_lora(check) for check in checks) or "--enable-tower-connector-lora" in argv
    if layout and layout.text_prefix and not needs_towers:
        argv.append("--language-model-only")
    return argv


def _has_tower_lora(check: Check) -> bool:
    return any(keys.is_tower(pair.module) for pair in check.adapter.pairs)


def lora_bytes(vllm: Vllm, base: BaseModel) -> int:
    """Return the GPU memory that vLLM sets aside for adapters.

    Every layer and expert gets 16-bit slots of the highest rank, whatever the adapters target (lora/layers/).
    """
    flags = vllm.flags or ServerFlags((), {})
    layer_widths = sum(sum(size) for size in base.modules.values() if isinstance(size, tuple))
    expert_widths = sum(3 * experts.count * sum(experts.shape or ()) for experts in base.experts.values())
    expert_rank = flags.max_expert_rank or flags.max_lora_rank
    values_per_slot = flags.max_lora_rank * layer_widths + expert_rank * expert_widths
    return 2 * flags.max_loras * values_per_slot


def launch(
    vllm: Vllm, installation: Installation, base: BaseModel, gpus: GpuChoice | None, port: int, key: str
) -> Launch:
    flags = vllm.flags or ServerFlags((), {})
    argv = [*without(flags.argv, _REPLACED), *_SMALL, "--host", "127.0.0.1", "--port", str(port)]

    max_length = "128" if base.pooling else "256"  # vLLM keeps to sentence-transformers' limit
    argv += ["--max-model-len", max_length]
    if (base.architecture or "").endswith("ForCausalLM") or flags.language_model_only:
        argv += ["--max-num-batched-tokens", "256"]

    in_float32 = flags.dtype == "float32"
    if gpus is None:
        argv += _ON_A_CPU
        if flags.dtype == "auto":
            argv += ["--dtype", "float32"]
            in_float32 = True
    else:
        if flags.tensor_parallel * flags.pipeline_parallel == 1:
            argv += ["--tensor-parallel-size", str(len(gpus.numbers) or 1)]
        argv += ["--gpu-memory-utilization", str(gpus.share)]

    model, argv = base_and_flags(base, argv, portable=False)
    return Launch(
        command=command.command_in(installation, ["vllm", "serve", model, *argv]),
        variables={**_VARIABLES, **installation.variables, "VLLM_API_KEY": key},
        in_float32=in_float32,
    )


def loader_job(vllm: Vllm, checks: Sequence[Check]) -> tuple[Path, object]:
    flags = vllm.flags or ServerFlags((), {})
    base = checks[0].base
    assert base is not None
    folder = local_folder(base.id, base.revision)

    hf_overrides = dict(flags.overrides)
    if base.quantization:
        # Quantized layers need a GPU's kernels, and have the same names as plain ones.
        hf_overrides["quantization_config"] = None

    options = {
        "max_lora_rank": flags.max_lora_rank,
        "max_expert_lora_rank": flags.max_expert_rank,
        "lora_target_modules": flags.target_modules,
        "enable_lora_embedding_modules": flags.embedding_modules,
        "enable_tower_connector_lora": flags.towers and not flags.language_model_only,
        "enable_mixed_moe_lora_format": flags.mixed_experts,
        "model_impl": flags.model_impl,
        "runner": flags.value("--runner") or "auto",
        "convert": flags.value("--convert") or "auto",
        "max_lora_cls_labels": flags.number("--max-lora-cls-labels"),
        "trust_remote_code": "--trust-remote-code" in flags.argv,
        "revision": None if folder else base.revision,
        "hf_overrides": hf_overrides,
    }

    adapters = []
    for check in checks:
        fused_experts = flags.mixed_experts and check.layers.has_fused_experts
        adapters.append({"path": str(check.folder.absolute()), "fused_experts": fused_experts})

    job = {"model": str(folder or base.id), "flags": flags.argv, "options": options, "adapters": adapters}
    return Path(__file__).parent / "scripts/meta_model.py", [job]
