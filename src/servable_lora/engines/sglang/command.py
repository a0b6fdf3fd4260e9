"""The `sglang serve` command for adapters, here and in SGLang's official image."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from servable_lora.artifacts.lora_config import CONFIG_FILE, parse_config
from servable_lora.engines.base_location import base_and_flags
from servable_lora.engines.command_line import with_entries, without
from servable_lora.engines.mounts import with_mounts
from servable_lora.engines.overrides import needs_bfloat16, precision_flags
from servable_lora.engines.protocol import Container, Installation, ServedAdapter
from servable_lora.engines.sglang import layers, records
from servable_lora.engines.sglang.behaviour import (
    SglangTarget,
    ignored_window_size,
    layout_of,
    listed_targets,
    used_targets,
)
from servable_lora.engines.sglang.flags import OVERRIDES
from servable_lora.errors import ReadError, UsageError
from servable_lora.formats.small_files import read_object
from servable_lora.rules import CheckInput, Target

UNFUSED = "--disable-shared-experts-fusion"
_READ_FILES = ("--tokenizer-path", "--chat-template", "--ssl-keyfile", "--ssl-certfile", "--ssl-ca-certs")


def on_shared_experts(check: CheckInput[Target]) -> bool:
    """On a GPU, SGLang may join a shared expert with the others, and its LoRA then finds no layer."""
    return any(".shared_expert" in each.served_name and not each.zero for each in check.layers.placements)


def stop_token_id(check: CheckInput[Target]) -> int | None:
    prompt, saved = check.prompt, check.adapter.tokenizer
    if prompt and prompt.stop_token_id is None and saved:
        return saved.added_tokens.get(prompt.stop_token or "")
    return prompt.stop_token_id if prompt else None


def needed_overrides(check: CheckInput[Target]) -> dict[str, Any]:
    is_needed = any(need.flag == "--generation-config" for need in check.prompt_needs)
    stop = stop_token_id(check) if is_needed else None
    stops = {"eos_token_id": [*check.base.stop_ids, stop]} if check.base and stop is not None else {}
    return check.config_overrides | stops


def target_words(sglang: SglangTarget, checks: Sequence[CheckInput[Target]]) -> list[str]:
    """For `--lora-target-modules`, which has no word for some layers."""
    needed = {target for check in checks for target in listed_targets(check) | used_targets(check)}
    words = {"fused_qkv_a_proj_with_mqa": layers.PACKED["fused_qkv_a_proj_with_mqa"][0]}
    chosen = sorted(words.get(target, target) for target in needed)
    choices = records.flags(sglang.known or records.KNOWN_VERSIONS[0])["--lora-target-modules"].choices
    layout = layout_of(checks[0])
    has_own_up = layout is not None and "up_proj" in needed  # the flag would take it for gate_up_proj
    return chosen if chosen and set(chosen) <= set(choices) and not has_own_up else ["all"]


def _other_ranks(sglang: SglangTarget) -> Iterator[int]:
    """The server starts with an adapter whose rank is too high, and ends at the first request for it."""
    for _, path in sglang.flags.adapters if sglang.flags else ():
        with contextlib.suppress(ReadError):
            yield parse_config(read_object(Path(path, CONFIG_FILE))).r


def required_flags(sglang: SglangTarget, checks: Sequence[CheckInput[Target]]) -> list[str]:
    overrides, name = needed_overrides(checks[0]), checks[0].base.id if checks[0].base else ""
    needed = {
        ("--enable-lora", "--max-lora-rank", str(max(*_other_ranks(sglang), *(c.config.r for c in checks), 1))): True,
        ("--lora-target-modules", *target_words(sglang, checks)): True,
        (UNFUSED,): any(map(on_shared_experts, checks)),
        ("--dtype", "bfloat16"): any(map(needs_bfloat16, checks)),
        ("--served-model-name", name.replace(":", "-")): ":" in name,
        (OVERRIDES, json.dumps(overrides)): bool(overrides),
    }
    return [word for words, is_needed in needed.items() if is_needed for word in words] + _within_window(checks[0])


def _within_window(check: CheckInput[Target]) -> list[str]:
    window = ignored_window_size(check)
    return ["--context-length", str(window)] if window else []


def serve_command(sglang: SglangTarget, adapters: Sequence[ServedAdapter], *, portable: bool = False) -> list[str]:
    """With the given server's flags, or else with those that the first adapter needs."""
    (check, _, path), flags = adapters[0], sglang.flags
    argv = list(flags.argv if flags else ())
    if check.is_merged:
        lora_flags = [word for word in argv if word.startswith("--") and "lora" in word]
        if flags is None:
            argv = [*precision_flags(check), *_within_window(check)]
        return ["sglang", "serve", "--model-path", path, *without(argv, ("--revision", *lora_flags))]
    assert check.base is not None
    if flags is None:
        argv = required_flags(sglang, [check])
        for flag, inner in {need.flag: need.path for need in check.prompt_needs if need.path}.items():
            argv += sglang.prompt_flag(flag, path if inner == "." else f"{path}/{inner}")
    model, argv = base_and_flags(check.base, argv, portable=portable)
    entries = [_entry(each) for each in adapters if (each.name, each.path) not in (flags.adapters if flags else ())]
    return ["sglang", "serve", "--model-path", model, *with_entries(argv, "--lora-paths", entries)]


def _entry(adapter: ServedAdapter) -> str:
    """SGLang splits a value at its first `=`, unless it is JSON."""
    if "=" in adapter.name or adapter.name.strip().startswith(("{", "-")):
        return json.dumps({"lora_name": adapter.name, "lora_path": adapter.path})
    return f"{adapter.name}={adapter.path}"


def command_in(installation: Installation, serve_command: Sequence[str]) -> list[str]:
    return [installation.python, "-m", "sglang.launch_server", *serve_command[2:]]


def container(sglang: SglangTarget, adapters: Sequence[ServedAdapter], secret_flags: Sequence[str]) -> Container:
    flags = sglang.flags
    assert flags is not None
    if sglang.version.is_devrelease:
        raise UsageError(f"{sglang} is not a release, so it has no image. Pass the version to run with --sglang.")
    if secret_flags:
        raise UsageError(
            f"SGLang takes {secret_flags[0]} on its command line, and the file would show it. Leave it out, and add it "
            "where you keep your secrets."
        )
    _, _, _, model, *argv = serve_command(sglang, adapters, portable=True)
    paths = [model, *(each.path for each in adapters), *(path for _, path in flags.adapters)]
    argv, volumes = with_mounts(argv, _READ_FILES, paths)
    port, scheme = flags.number("--port") or sglang.default_port, "https" if flags.has("--ssl-certfile") else "http"
    return Container(
        image=f"lmsysorg/sglang:v{sglang.version.public}",
        command=["sglang", "serve", "--model-path", model, *without(argv, ("--host",)), "--host", "0.0.0.0"],
        port=port,
        host=flags.value("--host"),
        gpus=flags.tensor_parallel * flags.pipeline_parallel * flags.data_parallel,
        volumes=volumes,
        secrets=[] if model.startswith("/") else ["HF_TOKEN"],
        health_url=f"{scheme}://127.0.0.1:{port}/health",
    )
