"""The `vllm serve` command for adapters."""

import json
from collections.abc import Sequence

from servable_lora.engines.base_location import base_and_flags
from servable_lora.engines.command_line import with_entries, without
from servable_lora.engines.overrides import needs_bfloat16, precision_flags
from servable_lora.engines.protocol import Installation, ServedAdapter
from servable_lora.engines.vllm import pooling_flags
from servable_lora.engines.vllm.behaviour import VllmTarget
from servable_lora.engines.vllm.flags import DEFAULT_RANK_LIMIT, RANK_LIMITS, rank_limit
from servable_lora.rules import CheckInput, Target


def needs_embedding_flag(vllm: VllmTarget, check: CheckInput[Target]) -> bool:
    return vllm.embeddings_need_flag and bool(check.layers.nonzero("embedding"))


def required_flags(vllm: VllmTarget, checks: Sequence[CheckInput[Target]]) -> list[str]:
    rank = max(check.config.max_rank for check in checks)
    needed = {
        ("--enable-lora",): True,
        ("--max-lora-rank", str(rank_limit(rank) or RANK_LIMITS[-1])): rank > DEFAULT_RANK_LIMIT,
        ("--enable-lora-embedding-modules",): any(needs_embedding_flag(vllm, check) for check in checks),
        ("--enable-tower-connector-lora",): any(check.layers.nonzero("tower") for check in checks),
        ("--enable-mixed-moe-lora-format",): any(check.layers.has_other_expert_layout for check in checks),
        ("--dtype", "bfloat16"): any(map(needs_bfloat16, checks)),
        ("--hf-overrides", json.dumps(checks[0].config_overrides)): bool(checks[0].config_overrides),
    }
    flags = [word for words, is_needed in needed.items() if is_needed for word in words]
    return flags + pooling_flags.required(vllm, checks)


def serve_command(vllm: VllmTarget, adapters: Sequence[ServedAdapter], *, portable: bool = False) -> list[str]:
    """With the given server's flags, or else with those that the first adapter needs."""
    check, _, path = adapters[0]
    argv = list(vllm.flags.argv if vllm.flags else ())
    if check.is_merged:
        lora_flags = (word for word in argv if word.startswith("--") and "lora" in word)
        wide = precision_flags(check) if vllm.flags is None else []
        return ["vllm", "serve", path, *without(argv, ("--revision", *lora_flags)), *wide]
    assert check.base is not None
    if vllm.flags is None:
        argv = required_flags(vllm, [check])
        for flag, inner in {need.flag: need.path for need in check.prompt_needs if need.path}.items():
            argv += [flag, path if inner == "." else f"{path}/{inner}"]
    model, argv = base_and_flags(check.base, argv, portable=portable)
    listed = vllm.flags.served_names if vllm.flags else []
    entries = [_entry(a, "--enable-mixed-moe-lora-format" in argv) for a in adapters if (a.name, a.path) not in listed]
    return ["vllm", "serve", model, *with_entries(argv, "--lora-modules", entries)]


def _entry(adapter: ServedAdapter, mixed: bool) -> str:
    """vLLM takes a value with a comma for JSON, and splits any other at each `=` (`LoRAParserAction`)."""
    layout = {"is_3d_lora_weight": True} if mixed and adapter.check.layers.has_fused_experts else {}
    if layout or {",", "="} & set(adapter.name + adapter.path):
        return json.dumps({"name": adapter.name, "path": adapter.path, **layout})
    return f"{adapter.name}={adapter.path}"


def command_in(installation: Installation, serve_command: Sequence[str]) -> list[str]:
    """`vllm serve` reads the metadata of a package named `vllm`, which other builds lack."""
    own = installation.distribution == "vllm"
    module = ["vllm.entrypoints.cli.main", "serve"] if own else ["vllm.entrypoints.openai.api_server", "--model"]
    return [installation.python, "-m", *module, *serve_command[2:]]
