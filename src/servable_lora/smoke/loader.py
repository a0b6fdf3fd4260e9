"""The `loader` level: vLLM's own model and LoRA loader, without weights or a GPU."""

import math
from collections.abc import Sequence
from typing import Any

from servable_lora.model.evidence import SmokeResult
from servable_lora.model.sources import local_folder
from servable_lora.pipeline import Subject
from servable_lora.rules.case import keys_of
from servable_lora.smoke.children import Installation, explained, run_script
from servable_lora.smoke.signatures import refusal
from servable_lora.target.flags import ServerFlags
from servable_lora.text import some


def run(vllm: Installation, subjects: Sequence[Subject], flags: ServerFlags, timeout: float) -> list[SmokeResult]:
    """The adapters share a base, and `flags` are those of their server."""
    base = subjects[0].case.base
    assert base is not None
    folder = local_folder(base.id, base.revision)
    options = {
        "max_lora_rank": flags.max_lora_rank,
        "max_expert_lora_rank": flags.max_expert_rank,
        "lora_target_modules": flags.target_modules,
        "enable_lora_embedding_modules": flags.embedding_modules,
        "enable_tower_connector_lora": flags.towers and not flags.language_model_only,
        "enable_mixed_moe_lora_format": flags.mixed_experts,
        "model_impl": flags.model_impl,
        "trust_remote_code": "--trust-remote-code" in flags.argv,
        "revision": None if folder else base.revision,
        # Quantized layers want a GPU's kernels, and have the same names as plain ones.
        "hf_overrides": {"quantization_config": None} if base.quantization else {},
    }
    adapters = [
        {"path": str(each.folder.absolute()), "fused_experts": flags.mixed_experts and each.case.needs.fused_experts}
        for each in subjects
    ]
    job = {"model": str(folder or base.id), "options": options, "adapters": adapters}
    (reply,) = run_script(vllm.python, "meta_model.py", [job], timeout, "vLLM's loader")["jobs"]
    if "error" in reply:
        raise explained("vLLM could not build the model without a GPU", reply["error"])
    return [_judge(subject, seen) for subject, seen in zip(subjects, reply["adapters"], strict=True)]


def _judge(subject: Subject, seen: dict[str, Any]) -> SmokeResult:
    if "error" in seen:
        return refusal(seen["error"], subject.folder, "loader")
    case, scales = subject.case, seen["scales"]
    pairs = [pair for pair in case.adapter.pairs if not case.is_zero(pair)]
    unused = [pair for pair in pairs if pair.keys[0] not in scales]
    rescaled = [] if unused else [p for p in pairs if not math.isclose(scales[p.keys[0]], case.config.scale(p.module))]
    if not (wrong := unused or rescaled):
        return SmokeResult("passed", evidence="loader")
    return SmokeResult(
        "unused",
        f"vLLM's loader {'left unused' if unused else 'gave a wrong scale to'} {len(wrong)} of "
        f"{len(case.adapter.pairs)} modules ({some([pair.module for pair in wrong])}).",
        "Try another version of vLLM, or merge the adapter into the base.",
        "loader",
        tensors=tuple(keys_of(wrong)),
    )
