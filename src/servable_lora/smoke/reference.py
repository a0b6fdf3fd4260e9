"""The trained model's output where the callback recorded none: from transformers and PEFT, on the CPU."""

import importlib.util
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from servable_lora.artifacts.base_lookup import local_folder
from servable_lora.artifacts.evidence import Probe
from servable_lora.engines.protocol import Check
from servable_lora.errors import NotRunError
from servable_lora.smoke.children import SCRIPTS, run_script
from servable_lora.smoke.parity import beginnings


def compute(
    checks: Sequence[Check], token_ids: list[int], timeout: float, trust_remote_code: bool
) -> list[Probe | str]:
    """For adapters that share a base and a task, each one's probe, or why there is none."""
    base = checks[0].base
    assert base is not None
    folder = local_folder(base.id, base.revision)
    room = _free_memory() / 1.3
    if not all(map(importlib.util.find_spec, ("torch", "transformers", "peft"))):
        return ["this Python lacks torch, transformers or PEFT"] * len(checks)
    if folder is None or not any(path.suffix in (".safetensors", ".bin") for path in folder.iterdir()):
        return ["the base model's weights are not on this machine"] * len(checks)
    if 2 * base.parameters > room:
        return ["the base model does not fit in this machine's free memory"] * len(checks)

    if (task := checks[0].task).kind == "embed" and task.pooling is None:
        return ["no file shows how training pooled the tokens"] * len(checks)

    paths = [str(check.folder.absolute()) for check in checks]
    request = {
        "base": str(folder),
        "dtype": "float32" if 4 * base.parameters <= room else "bfloat16",
        "trust_remote_code": trust_remote_code,
        "token_ids": token_ids,
        "adapters": paths,
        "task": task.kind,
        "lengths": beginnings(token_ids),
        "pooling": task.pooling and task.pooling.type,
    }
    try:
        engine, script = checks[0].target, SCRIPTS / "probe.py"
        replies = run_script(engine, sys.executable, script, request, timeout, "Running the base model")
    except NotRunError as error:
        return [error.detail.rstrip(".")] * len(checks)
    return [_decode(replies[path], path) for path in paths]


def _decode(reply: object, path: str) -> Probe | str:
    if isinstance(reply, str):
        return reply.replace(path, Path(path).name).rstrip(".")
    probe = msgspec.convert(reply, Probe)
    return probe if probe.is_finite else "the model gives NaN in transformers"


def _free_memory() -> float:
    """In bytes, within a container's limit. Unknown counts as plenty."""
    amounts = [float("inf")]
    meminfo, cgroup = Path("/proc/meminfo"), Path("/sys/fs/cgroup")
    if meminfo.exists() and (available := re.search(r"MemAvailable: +(\d+)", meminfo.read_text())):
        amounts.append(1024 * int(available[1]))
    if (cgroup / "memory.max").exists() and (limit := (cgroup / "memory.max").read_text().strip()).isdigit():
        used = re.search(r"^anon (\d+)", (cgroup / "memory.stat").read_text(), re.MULTILINE)
        amounts.append(int(limit) - (int(used[1]) if used else 0))
    return min(amounts)
