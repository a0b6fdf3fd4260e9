"""The `loader` level: the engine's own model and LoRA loader, without weights or a GPU."""

import math
from collections.abc import Sequence
from typing import Any

from servable_lora.artifacts.adapter import LoraPair, keys_of
from servable_lora.artifacts.evidence import SmokeResult
from servable_lora.engines import registry
from servable_lora.engines.diagnosis import explain_failure
from servable_lora.rules import Check, EngineModel
from servable_lora.rules.module_rules import among_modules
from servable_lora.smoke.children import run_script
from servable_lora.smoke.server_test import rejection


def run(engine: EngineModel, python: str, checks: Sequence[Check], timeout: float) -> list[SmokeResult]:
    """Try each adapter in the engine's loader. They share a base model, and `engine` has the flags of their server."""
    script, request = registry.launcher_for(engine).loader_job(checks)
    (reply,) = run_script(engine, python, script, request, timeout, f"{engine.name}'s loader")["jobs"]
    if "refusal" in reply:
        detail = f"{engine.name} does not start with these flags. Its own check says: {reply['refusal'][:300]}"
        return [SmokeResult("rejected", detail, "Correct the server's flags.", "loader")] * len(checks)
    if "error" in reply:
        what = f"{engine.name} could not build the model without a GPU"
        raise explain_failure(registry.find(engine.key).known_errors, what, reply["error"])
    return [_result(check, seen) for check, seen in zip(checks, reply["adapters"], strict=True)]


def _result(check: Check, seen: dict[str, Any]) -> SmokeResult:
    if "error" in seen:
        return rejection(check, seen["error"], "loader")

    scales = seen["scales"]
    pairs = [pair for pair in check.adapter.pairs if pair.keys not in check.adapter.zero_pairs]
    unused = [pair for pair in pairs if pair.keys[0] not in scales]
    if unused:
        return _failure(check, "did not use", unused)

    rescaled = [pair for pair in pairs if not math.isclose(scales[pair.keys[0]], check.config.scale(pair.module))]
    if rescaled:
        return _failure(check, "gave a wrong scale to", rescaled)
    return SmokeResult("passed", evidence="loader")


def _failure(check: Check, what: str, pairs: list[LoraPair]) -> SmokeResult:
    name = check.engine.name
    return SmokeResult(
        "unused",
        f"{name}'s loader {what} {among_modules(check, pairs)}.",
        f"Try another version of {name}, or merge the adapter into the base model.",
        "loader",
        tensors=tuple(keys_of(pairs)),
    )
