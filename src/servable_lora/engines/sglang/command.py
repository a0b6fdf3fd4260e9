"""The `sglang serve` command for adapters, here and in SGLang's official image."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from servable_lora.artifacts.lora_config import CONFIG_FILE, parse_config
from servable_lora.engines.command_parts import (
    base_and_flags,
    for_a_container,
    model_in_container,
    prompt_flags,
    rank_with_room,
    without_lora_flags,
)
from servable_lora.engines.launcher import Container, DeploySetup, Installation, ServedAdapter
from servable_lora.engines.mounts import hub_variables, mounted
from servable_lora.engines.sglang import layers, records
from servable_lora.engines.sglang.behaviour import (
    Sglang,
    ignored_window_size,
    layout_of,
    listed_targets,
    used_targets,
)
from servable_lora.engines.sglang.flags import OVERRIDES
from servable_lora.errors import ReadError, UsageError
from servable_lora.formats.command_line import with_entries, without
from servable_lora.formats.small_files import read_object
from servable_lora.rules import Check
from servable_lora.rules.overrides import needs_bfloat16, precision_flags

DEFAULT_PORT = 30000
UNFUSED = "--disable-shared-experts-fusion"
_KEY_VARIABLES = {  # SGLang takes its keys only as flags
    "--api-key": "SGLANG_API_KEY",
    "--admin-api-key": "SGLANG_ADMIN_API_KEY",
    "--ssl-keyfile-password": "SGLANG_SSL_KEYFILE_PASSWORD",
}
_READ_FILES = ("--tokenizer-path", "--chat-template", "--ssl-keyfile", "--ssl-certfile", "--ssl-ca-certs")


def on_shared_experts(check: Check) -> bool:
    """Whether the adapter changes a shared expert.

    On a GPU, SGLang may join a shared expert with the other experts, and its LoRA then finds no layer.
    """
    return any(".shared_expert" in placed.served_name and not placed.zero for placed in check.layers.placements)


def stop_token_id(check: Check) -> int | None:
    prompt = check.facts.prompt
    if not prompt:
        return None

    saved_tokenizer = check.adapter.tokenizer
    if prompt.stop_token_id is None and saved_tokenizer:
        return saved_tokenizer.added_tokens.get(prompt.stop_token or "")
    return prompt.stop_token_id


def needed_overrides(check: Check) -> dict[str, Any]:
    overrides = dict(check.facts.config_overrides)
    needs_stop_token = any(need.flag == "--generation-config" for need in check.prompt_needs)
    if needs_stop_token:
        stop_id = stop_token_id(check)
        if check.base and stop_id is not None:
            overrides["eos_token_id"] = [*check.base.stop_ids, stop_id]
    return overrides


def target_words(sglang: Sglang, checks: Sequence[Check]) -> list[str]:
    """Return the values for `--lora-target-modules`. They are just `all` if it has no word for a needed layer."""
    needed: set[str] = set()
    for check in checks:
        needed |= listed_targets(check) | used_targets(check)

    spellings = {"fused_qkv_a_proj_with_mqa": layers.PACKED["fused_qkv_a_proj_with_mqa"][0]}
    words = sorted(spellings.get(target, target) for target in needed)

    known_flags = records.flags(sglang.known or records.KNOWN_VERSIONS[0])
    are_accepted = set(words) <= set(known_flags["--lora-target-modules"].choices)
    has_own_up_proj = layout_of(checks[0]) is not None and "up_proj" in needed  # the flag would read gate_up_proj
    if words and are_accepted and not has_own_up_proj:
        return words
    return ["all"]


def _other_ranks(sglang: Sglang) -> Iterator[int]:
    """Yield the rank of each adapter that is already in `--lora-paths`.

    The server starts even if the rank of one is too high, and then crashes at the first request for it.
    """
    if sglang.flags is None:
        return
    for _, path in sglang.flags.served_names:
        with contextlib.suppress(ReadError):
            yield parse_config(read_object(Path(path, CONFIG_FILE))).r


def required_flags(sglang: Sglang, checks: Sequence[Check]) -> list[str]:
    first = checks[0]
    overrides = needed_overrides(first)
    ranks = [*_other_ranks(sglang), *(check.config.r for check in checks)]

    flags = ["--enable-lora", "--max-lora-rank", str(max(*ranks, 1))]
    flags += ["--lora-target-modules", *target_words(sglang, checks)]
    if any(on_shared_experts(check) for check in checks):
        flags.append(UNFUSED)
    if any(needs_bfloat16(check) for check in checks):
        flags += ["--dtype", "bfloat16"]
    if first.base and ":" in first.base.id:
        flags += ["--served-model-name", first.base.id.replace(":", "-")]
    if overrides:
        flags += [OVERRIDES, json.dumps(overrides)]
    return flags + _within_window(first)


def _within_window(check: Check) -> list[str]:
    """Return the flag that keeps texts within a sliding window that SGLang ignores, if the model has one."""
    window = ignored_window_size(check)
    if not window:
        return []
    return ["--context-length", str(window)]


def serve_command(sglang: Sglang, adapters: Sequence[ServedAdapter], *, portable: bool = False) -> list[str]:
    """Return the command with the given server's flags, or else with those that the first adapter needs."""
    check, _, path = adapters[0]
    if check.facts.is_merged:
        return ["sglang", "serve", "--model-path", path, *_flags_for_merged_model(sglang, check)]
    assert check.base is not None

    if sglang.flags is None:
        argv = required_flags(sglang, [check]) + prompt_flags(check, path)
        listed = []
    else:
        argv = list(sglang.flags.argv)
        listed = sglang.flags.served_names
    model, argv = base_and_flags(check.base, argv, portable=portable)

    entries = [_entry(adapter) for adapter in adapters if (adapter.name, adapter.path) not in listed]
    return ["sglang", "serve", "--model-path", model, *with_entries(argv, "--lora-paths", entries)]


def _flags_for_merged_model(sglang: Sglang, check: Check) -> list[str]:
    if sglang.flags is None:
        return [*precision_flags(check), *_within_window(check)]
    return without_lora_flags(sglang.flags.argv)


def _entry(adapter: ServedAdapter) -> str:
    """Return the adapter's entry for `--lora-paths`. SGLang splits a value at its first `=`, unless it is JSON."""
    if "=" in adapter.name or adapter.name.strip().startswith(("{", "-")):
        return json.dumps({"lora_name": adapter.name, "lora_path": adapter.path})
    return f"{adapter.name}={adapter.path}"


def command_in(installation: Installation, serve_command: Sequence[str]) -> list[str]:
    return [installation.python, "-m", "sglang.launch_server", *serve_command[2:]]


def deploy_setup(checks: Sequence[Check]) -> DeploySetup:
    admin_key = {"--admin-api-key": _KEY_VARIABLES["--admin-api-key"]}
    return DeploySetup(["--max-lora-rank", str(rank_with_room(checks))], secret_flags=admin_key)


def container(sglang: Sglang, adapters: Sequence[ServedAdapter], secret_flags: Sequence[str]) -> Container:
    flags = sglang.flags
    assert flags is not None
    if sglang.version.is_devrelease:
        raise UsageError(f"{sglang} is not a release, so it has no image. Pass the version to run with --sglang.")

    adapters = for_a_container(adapters)
    _, _, _, model, *argv = serve_command(sglang, adapters, portable=True)
    model, argv = model_in_container(model, argv)
    adapter_paths = [adapter.path for adapter in adapters]
    listed_paths = [path for _, path in flags.served_names]
    argv, volumes = mounted(argv, _READ_FILES, [model, *adapter_paths, *listed_paths])

    variables, secrets = hub_variables(model)
    from_variables = {}
    for flag, variable in _KEY_VARIABLES.items():
        if any(word.startswith("--") and flag.startswith(word) for word in secret_flags):
            from_variables[flag] = variable

    port = flags.number("--port") or DEFAULT_PORT
    scheme = "https" if flags.has("--ssl-certfile") else "http"
    return Container(
        image=f"lmsysorg/sglang:v{sglang.version.public}",
        command=["sglang", "serve", "--model-path", model, *without(argv, ("--host",)), "--host", "0.0.0.0"],
        port=port,
        host=flags.value("--host"),
        gpus=flags.gpu_count * flags.data_parallel,
        volumes=volumes,
        secrets=[*from_variables.values(), *secrets],
        health_url=f"{scheme}://127.0.0.1:{port}/health",
        variables=variables,
        secret_flags=from_variables,
    )
