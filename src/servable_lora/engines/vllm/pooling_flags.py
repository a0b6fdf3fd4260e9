"""The flags that make vLLM classify or embed, and what it does under given ones (vllm/config/model.py)."""

import json
from collections.abc import Sequence

from servable_lora.artifacts.base_model import BaseModel
from servable_lora.engines.vllm.behaviour import Vllm
from servable_lora.engines.vllm.flags import ServerFlags
from servable_lora.rules import Check


def required(vllm: Vllm, checks: Sequence[Check]) -> list[str]:
    """Return the flags that set a server up for the task of these adapters, which must all have the same task."""
    task = checks[0].task
    base = checks[0].base
    if base is None or task.kind == "other":
        return []
    if task.kind == "generate":
        return ["--runner", "generate"] if base.pooling else []

    flags = ["--runner", "pooling"]
    if _generates(base):
        flags += ["--convert", task.kind]

    most_labels = max(check.task.labels for check in checks)
    if most_labels > base.labels and vllm.serves_pooling_adapters:
        flags += ["--max-lora-cls-labels", str(most_labels)]

    for check in checks:
        if check.evidence.prompts.scoring_template:
            flags += ["--chat-template", check.evidence.prompts.scoring_template]
            break

    pooler: dict[str, object] = {}
    if any(check.task.raw_scores for check in checks):
        pooler["use_activation"] = False
    if task.pooling and task.pooling != base.pooling:
        pooler["pooling_type"] = task.pooling.type
        if vllm.serves_pooling_adapters:
            pooler["use_activation"] = task.pooling.normalized
    if pooler:
        flags += ["--pooler-config", json.dumps(pooler)]
    return flags


def served_task(flags: ServerFlags, base: BaseModel) -> str | None:
    """Return the task of a server with these flags, or None if settings that are not checked may change it."""
    if flags.has("--config") or flags.has("--task") or "architectures" in flags.overrides:
        return None
    if base.pooling and base.pooling.unknown:
        return None

    runner = flags.value("--runner") or "auto"
    if runner not in ("auto", "pooling"):
        return "generate"

    convert = flags.value("--convert") or "auto"
    if convert not in ("auto", "none"):
        return convert

    if runner == "auto" and _generates_by_default(base):
        return "generate"
    if (base.architecture or "").endswith("ForSequenceClassification"):
        return "classify"
    return "embed"


def served_pooling_type(flags: ServerFlags, base: BaseModel) -> object:
    """Return how the server pools the tokens, or None if that is left to the default of vLLM's model class."""
    given = flags.pooler.get("seq_pooling_type") or flags.pooler.get("pooling_type")
    if given:
        return given
    if base.pooling:
        return base.pooling.type
    return "LAST" if _generates(base) else None


def label_limit(flags: ServerFlags, base: BaseModel) -> int:
    """Return the most labels that the server allows in an adapter's classification head."""
    limit = flags.number("--max-lora-cls-labels")
    if limit:
        return limit

    label_names = flags.overrides.get("id2label")
    if isinstance(label_names, dict):
        return len(label_names)

    label_count = flags.overrides.get("num_labels")
    if isinstance(label_count, int):
        return label_count
    return base.labels


def modelled(flags: ServerFlags, check: Check) -> set[str]:
    """Return the flags that the rules on pooling models account for."""
    if check.task.kind not in ("classify", "embed"):
        return set()

    known_settings = {"use_activation"}
    if check.task.kind == "embed":
        known_settings |= {"pooling_type", "seq_pooling_type"}

    modelled_flags = {"--runner", "--convert"}
    if flags.pooler.keys() <= known_settings:
        modelled_flags.add("--pooler-config")
    return modelled_flags


def _generates(base: BaseModel) -> bool:
    return (base.architecture or "").endswith("ForCausalLM")


def _generates_by_default(base: BaseModel) -> bool:
    return _generates(base) and base.pooling is None
