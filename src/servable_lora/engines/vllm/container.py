"""How to run a serve command in vLLM's official container image."""

import os
from collections.abc import Sequence

from servable_lora.engines.command_line import without
from servable_lora.engines.mounts import with_mounts
from servable_lora.engines.protocol import Container, ServedAdapter
from servable_lora.engines.vllm.behaviour import VllmTarget
from servable_lora.engines.vllm.command import serve_command
from servable_lora.errors import UsageError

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


def container(vllm: VllmTarget, adapters: Sequence[ServedAdapter], secret_flags: Sequence[str]) -> Container:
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

    _, _, model, *argv = serve_command(vllm, adapters, portable=True)
    adapter_paths = [adapter.path for adapter in adapters]
    argv, volumes = with_mounts(argv, _READ_FILES, [model, *adapter_paths, *listed_paths])

    secrets = []
    if any(word.startswith("--api") for word in secret_flags):
        secrets.append("VLLM_API_KEY")
    is_on_hub = not model.startswith("/")
    if is_on_hub or any(word.startswith("--hf") for word in secret_flags):
        secrets.append("HF_TOKEN")

    port = flags.number("--port") or 8000
    scheme = "https" if flags.has("--ssl-certfile") else "http"
    return Container(
        image=f"vllm/vllm-openai:v{vllm.version.public}",
        command=["vllm", "serve", model, *without(argv, ("--host",)), "--host", "0.0.0.0"],
        port=port,
        host=flags.value("--host"),
        gpus=flags.tensor_parallel * flags.pipeline_parallel * flags.data_parallel,
        volumes=volumes,
        secrets=secrets,
        health_url=f"{scheme}://127.0.0.1:{port}/health",
    )
