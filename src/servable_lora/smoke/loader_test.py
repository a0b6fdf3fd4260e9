"""The `loader` level: the engine's own model and LoRA loader, without weights or a GPU."""

import math
from collections.abc import Sequence
from typing import Any

from servable_lora.artifacts.adapter import keys_of
from servable_lora.artifacts.evidence import SmokeResult
from servable_lora.engines.diagnosis import explain_failure
from servable_lora.engines.protocol import Check, Engine
from servable_lora.rules.module_rules import among_modules
from servable_lora.smoke.children import run_script
from servable_lora.smoke.server_test import rejection


def run(engine: Engine, python: str, checks: Sequence[Check], timeout: float) -> list[SmokeResult]:
    """The adapters share a base model, and `engine` has the flags of their server."""
    (reply,) = run_script(engine, python, *engine.loader_job(checks), timeout, f"{engine.name}'s loader")["jobs"]
    if "error" in reply:
        what = f"{engine.name} could not build the model without a GPU"
        raise explain_failure(engine.known_errors, what, reply["error"])
    return [_result(check, seen) for check, seen in zip(checks, reply["adapters"], strict=True)]


def _result(check: Check, seen: dict[str, Any]) -> SmokeResult:
    if "error" in seen:
        return rejection(check, seen["error"], "loader")
    scales, name = seen["scales"], check.target.name
    pairs = [pair for pair in check.adapter.pairs if pair.keys not in check.adapter.zero_pairs]
    unused = [pair for pair in pairs if pair.keys[0] not in scales]
    if not (wrong := unused or [p for p in pairs if not math.isclose(scales[p.keys[0]], check.config.scale(p.module))]):
        return SmokeResult("passed", evidence="loader")
    return SmokeResult(
        "unused",
        f"{name}'s loader {'did not use' if unused else 'gave a wrong scale to'} {among_modules(check, wrong)}.",
        f"Try another version of {name}, or merge the adapter into the base model.",
        "loader",
        tensors=tuple(keys_of(wrong)),
    )
