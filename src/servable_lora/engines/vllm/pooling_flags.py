"""The flags that make vLLM classify or embed, and what it does under given ones (vllm/config/model.py)."""

import json
from collections.abc import Sequence

from servable_lora.artifacts.base_model import BaseModel
from servable_lora.engines.vllm.behaviour import VllmTarget
from servable_lora.engines.vllm.flags import ServerFlags
from servable_lora.rules import CheckInput, Target


def required(vllm: VllmTarget, checks: Sequence[CheckInput[Target]]) -> list[str]:
    """The adapters have the same task."""
    task, base = checks[0].task, checks[0].base
    if base is None or task.kind == "other":
        return []
    if task.kind == "generate":
        return ["--runner", "generate"] if base.pooling else []
    flags = ["--runner", "pooling", *["--convert", task.kind] * _generates(base)]
    labels = [check.task.labels for check in checks]
    if max(labels) > base.labels and vllm.serves_pooling_adapters:
        flags += ["--max-lora-cls-labels", str(max(labels))]
    if template := next((check.prompts.scoring_template for check in checks if check.prompts.scoring_template), None):
        flags += ["--chat-template", template]
    pooler: dict[str, object] = {"use_activation": False} if any(check.task.raw_scores for check in checks) else {}
    if task.pooling and task.pooling != base.pooling:
        pooler["pooling_type"] = task.pooling.type
        pooler |= {"use_activation": task.pooling.normalized} if vllm.serves_pooling_adapters else {}
    return flags + ["--pooler-config", json.dumps(pooler)] * bool(pooler)


def served_task(flags: ServerFlags, base: BaseModel) -> str | None:
    """None where further flags may change it."""
    if flags.has("--config") or flags.has("--task") or "architectures" in flags.hf_overrides:
        return None
    if base.pooling and base.pooling.unknown:
        return None
    runner, convert = flags.value("--runner") or "auto", flags.value("--convert") or "auto"
    if runner != "pooling" and (runner != "auto" or (convert in ("auto", "none") and _generates_by_default(base))):
        return "generate"
    own = "classify" if (base.architecture or "").endswith("ForSequenceClassification") else "embed"
    return own if convert in ("auto", "none") else convert


def served_pooling_type(flags: ServerFlags, base: BaseModel) -> object:
    """None where it is the default of a model class of vLLM's."""
    given = flags.pooler.get("seq_pooling_type") or flags.pooler.get("pooling_type")
    return given or (base.pooling.type if base.pooling else "LAST" if _generates(base) else None)


def label_limit(flags: ServerFlags, base: BaseModel) -> int:
    names, count = flags.hf_overrides.get("id2label"), flags.hf_overrides.get("num_labels")
    own = len(names) if isinstance(names, dict) else count if isinstance(count, int) else base.labels
    return flags.number("--max-lora-cls-labels") or own


def modelled(flags: ServerFlags, check: CheckInput[Target]) -> set[str]:
    """The flags that the rules on pooling models account for."""
    if check.task.kind not in ("classify", "embed"):
        return set()
    known = {"use_activation", *(("pooling_type", "seq_pooling_type") if check.task.kind == "embed" else ())}
    return {"--runner", "--convert", *["--pooler-config"] * (flags.pooler.keys() <= known)}


def _generates(base: BaseModel) -> bool:
    return (base.architecture or "").endswith("ForCausalLM")


def _generates_by_default(base: BaseModel) -> bool:
    return _generates(base) and base.pooling is None
