"""The `vllm serve` command for adapters, here and in vLLM's official image."""

import json
import os
from collections.abc import Sequence

from servable_lora.artifacts.versions import parse_version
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
from servable_lora.engines.vllm import pooling_flags
from servable_lora.engines.vllm.behaviour import Vllm
from servable_lora.engines.vllm.flags import DEFAULT_RANK_LIMIT, RANK_LIMITS, rank_limit
from servable_lora.errors import UsageError
from servable_lora.formats.command_line import with_entries, without
from servable_lora.rules import Check
from servable_lora.rules.overrides import needs_bfloat16, precision_flags

_READ_FILES = (
    "--tokenizer",
    "--chat-template",
    "--generation-config",
    "--hf-config-path",
    "--allowed-local-media-path",
    "--ssl-keyfile",
    "--ssl-certfile",
    "--ssl-ca-certs",
    "--tool-parser-plugin",
    "--reasoning-parser-plugin",
    "--log-config-file",
)


def needs_embedding_flag(vllm: Vllm, check: Check) -> bool:
    return vllm.embeddings_need_flag and bool(check.layers.nonzero("embedding"))


def required_flags(vllm: Vllm, checks: Sequence[Check]) -> list[str]:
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
    if checks[0].facts.config_overrides:
        flags += ["--hf-overrides", json.dumps(checks[0].facts.config_overrides)]

    return flags + image_flags(checks[0]) + pooling_flags.required(vllm, checks)


def image_flags(check: Check) -> list[str]:
    if not check.facts.image_arguments:
        return []
    return ["--mm-processor-kwargs", json.dumps(check.facts.image_arguments)]


def serve_command(vllm: Vllm, adapters: Sequence[ServedAdapter], *, portable: bool = False) -> list[str]:
    """Return the command with the given server's flags, or else with those that the first adapter needs."""
    check, _, path = adapters[0]
    if check.facts.is_merged:
        return ["vllm", "serve", path, *_flags_for_merged_model(vllm, check)]
    assert check.base is not None

    if vllm.flags is None:
        argv = required_flags(vllm, [check]) + prompt_flags(check, path)
        listed = []
    else:
        argv = list(vllm.flags.argv)
        listed = vllm.flags.served_names
    model, argv = base_and_flags(check.base, argv, portable=portable)

    mixed = "--enable-mixed-moe-lora-format" in argv
    entries = [_entry(adapter, mixed) for adapter in adapters if (adapter.name, adapter.path) not in listed]
    return ["vllm", "serve", model, *with_entries(argv, "--lora-modules", entries)]


def _flags_for_merged_model(vllm: Vllm, check: Check) -> list[str]:
    if vllm.flags is None:
        return precision_flags(check) + image_flags(check)
    return without_lora_flags(vllm.flags.argv)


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
    elif parse_version(installation.version).release >= (0, 32):  # 0.37 no longer has the module below
        entry_point = ["vllm.entrypoints.launchers.api_server.entry", "--model"]
    else:
        entry_point = ["vllm.entrypoints.openai.api_server", "--model"]
    return [installation.python, "-m", *entry_point, *serve_command[2:]]


def deploy_setup(checks: Sequence[Check]) -> DeploySetup:
    rank = rank_limit(rank_with_room(checks)) or RANK_LIMITS[-1]
    places = len(checks) + 1  # one is for the adapter that is being tested
    flags = ["--max-lora-rank", str(rank), "--max-loras", str(places)]
    return DeploySetup(flags, {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"})


def container(vllm: Vllm, adapters: Sequence[ServedAdapter], secret_flags: Sequence[str]) -> Container:
    flags = vllm.flags
    assert flags is not None
    assert adapters[0].check.base is not None

    if vllm.version.is_devrelease:
        raise UsageError(f"{vllm} is not a release, so it has no image. Pass the version to run with --vllm.")
    if flags.has("--uds") or flags.has("--headless"):
        raise UsageError("A container's readiness probe needs a port. Leave out --uds and --headless.")
    listed_paths = [path for _, path in flags.served_names]
    for path in listed_paths:
        if os.path.exists(path) and not path.startswith("/"):  # noqa: PTH110
            raise UsageError(f"{path} in --lora-modules must be an absolute path, to be mounted in a container.")

    adapters = for_a_container(adapters)
    _, _, model, *argv = serve_command(vllm, adapters, portable=True)
    model, argv = model_in_container(model, argv)
    adapter_paths = [adapter.path for adapter in adapters]
    argv, volumes = mounted(argv, _READ_FILES, [model, *adapter_paths, *listed_paths])

    variables, secrets = hub_variables(model)
    if any(word.startswith("--api") for word in secret_flags):
        secrets.insert(0, "VLLM_API_KEY")
    if any(word.startswith("--hf") for word in secret_flags) and "HF_TOKEN" not in secrets:
        secrets.append("HF_TOKEN")

    port = flags.number("--port") or 8000
    scheme = "https" if flags.has("--ssl-certfile") else "http"
    return Container(
        image=f"vllm/vllm-openai:v{vllm.version.public}",
        command=["vllm", "serve", model, *without(argv, ("--host",)), "--host", "0.0.0.0"],
        port=port,
        host=flags.value("--host"),
        gpus=flags.gpu_count * flags.data_parallel,
        volumes=volumes,
        secrets=secrets,
        health_url=f"{scheme}://127.0.0.1:{port}/health",
        variables=variables,
    )
