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
    flags = ["--enable-lora"]

    rank = max(check.config.max_rank for check in checks)
    if rank > DEFAULT_RANK_LIMIT:
        flags += ["--max-lora-rank", str(rank_limit(rank) or RANK_LIMITS[-1])]
    if any(needs_embedding_flag(vllm, check) for check in checks):
        flags.append("--enable-lora-embedding-modules")
    if any(check.layers.nonzero("tower") for check in checks):
        flags.append("--enable-tower-connector-lora")
    if any(check.layers.has_other_expert_layout for check in checks):
        flags.append("--enable-mixed-moe-lora-format")
    if any(needs_bfloat16(check) for check in checks):
        flags += ["--dtype", "bfloat16"]
    if checks[0].config_overrides:
        flags += ["--hf-overrides", json.dumps(checks[0].config_overrides)]

    return flags + pooling_flags.required(vllm, checks)


def serve_command(vllm: VllmTarget, adapters: Sequence[ServedAdapter], *, portable: bool = False) -> list[str]:
    """Return the command with the given server's flags, or else with those that the first adapter needs."""
    check, _, path = adapters[0]
    if check.is_merged:
        return ["vllm", "serve", path, *_flags_for_merged_model(vllm, check)]
    assert check.base is not None

    if vllm.flags is None:
        argv = required_flags(vllm, [check]) + _prompt_flags(check, path)
        listed = []
    else:
        argv = list(vllm.flags.argv)
        listed = vllm.flags.served_names
    model, argv = base_and_flags(check.base, argv, portable=portable)

    mixed = "--enable-mixed-moe-lora-format" in argv
    entries = [_entry(adapter, mixed) for adapter in adapters if (adapter.name, adapter.path) not in listed]
    return ["vllm", "serve", model, *with_entries(argv, "--lora-modules", entries)]


def _flags_for_merged_model(vllm: VllmTarget, check: CheckInput[Target]) -> list[str]:
    if vllm.flags is None:
        return precision_flags(check)
    lora_flags = [word for word in vllm.flags.argv if word.startswith("--") and "lora" in word]
    return without(vllm.flags.argv, ("--revision", *lora_flags))


def _prompt_flags(check: CheckInput[Target], adapter_path: str) -> list[str]:
    """Return the flags that point the server to files in the adapter's folder, such as its chat template."""
    relative_paths = {need.flag: need.path for need in check.prompt_needs if need.path}
    argv = []
    for flag, relative_path in relative_paths.items():
        path = adapter_path if relative_path == "." else f"{adapter_path}/{relative_path}"
        argv += [flag, path]
    return argv


def _entry(adapter: ServedAdapter, mixed: bool) -> str:
    """Return the adapter's entry for `--lora-modules`.

    vLLM reads a value with a comma as JSON, and splits any other value at each `=` (`LoRAParserAction`).
    """
    entry = {"name": adapter.name, "path": adapter.path}
    if mixed and adapter.check.layers.has_fused_experts:
        return json.dumps({**entry, "is_3d_lora_weight": True})

    text = adapter.name + adapter.path
    if "," in text or "=" in text:
        return json.dumps(entry)
    return f"{adapter.name}={adapter.path}"


def command_in(installation: Installation, serve_command: Sequence[str]) -> list[str]:
    """Return the same command, run by that installation's interpreter.

    `vllm serve` reads the metadata of a package named `vllm`. Other builds lack it, and start the API server directly.
    """
    if installation.distribution == "vllm":
        entry_point = ["vllm.entrypoints.cli.main", "serve"]
    else:
        entry_point = ["vllm.entrypoints.openai.api_server", "--model"]
    return [installation.python, "-m", *entry_point, *serve_command[2:]]
