"""Compute the trained model's output with transformers and PEFT on the CPU, where the callback recorded none."""

import importlib.util
import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from servable_lora.artifacts.base_lookup import local_folder
from servable_lora.artifacts.evidence import Probe, Reference
from servable_lora.errors import NotRunError
from servable_lora.rules import Check
from servable_lora.smoke.children import SCRIPTS, run_script
from servable_lora.smoke.parity import beginnings


def recorded(check: Check) -> Reference:
    """Return the probe from the adapter's training, if there is one for its task."""
    probe = check.facts.probe
    if probe and probe.task == check.task.kind:
        return Reference(probe)
    return Reference(why_missing="no manifest records its output")


def compute(checks: Sequence[Check], token_ids: list[int], timeout: float, trust_remote_code: bool) -> list[Reference]:
    """Return each adapter's probe, or the reason why it has none. The adapters must share a base and a task."""
    base = checks[0].base
    assert base is not None
    folder = local_folder(base.id, base.revision)
    room = _free_memory() / 1.3

    if not all(map(importlib.util.find_spec, ("torch", "transformers", "peft"))):
        return _none_for(checks, "this Python lacks torch, transformers or PEFT")
    if folder is None or not any(path.suffix in (".safetensors", ".bin") for path in folder.iterdir()):
        return _none_for(checks, "the base model's weights are not on this machine")
    if 2 * base.parameters > room:
        return _none_for(checks, "the base model does not fit in this machine's free memory")

    task = checks[0].task
    if task.kind == "embed" and task.pooling is None:
        return _none_for(checks, "no file shows how training pooled the tokens")

    paths = [str(check.folder.absolute()) for check in checks]
    request = {
        "base": str(folder),
        "dtype": "float32" if 4 * base.parameters <= room else "bfloat16",
        "trust_remote_code": trust_remote_code,
        "token_ids": token_ids,
        "adapters": paths,
        "task": task.kind,
        "lengths": beginnings(token_ids),
        "pooling": task.pooling.type if task.pooling else None,
    }
    engine = checks[0].engine
    script = SCRIPTS / "probe.py"
    try:
        replies = run_script(engine, sys.executable, script, request, timeout, "Running the base model")
    except NotRunError as error:
        return _none_for(checks, error.detail.rstrip("."))
    return [_decode(replies[path], path) for path in paths]


def _none_for(checks: Sequence[Check], reason: str) -> list[Reference]:
    return [Reference(why_missing=reason) for _ in checks]


def _decode(reply: object, path: str) -> Reference:
    """The script replies with a probe, or with the text of its error."""
    if isinstance(reply, str):
        return Reference(why_missing=reply.replace(path, Path(path).name).rstrip("."))
    probe = msgspec.convert(reply, Probe)
    if not probe.is_finite:
        return Reference(why_missing="the model gives NaN in transformers")
    return Reference(probe)


def _free_memory() -> float:
    """Return the free memory in bytes, within a container's limit. It is infinite if it cannot be found out."""
    return min(_free_on_machine(), _free_in_container())


def _free_on_machine() -> float:
    meminfo = Path("/proc/meminfo")
    if not meminfo.exists():
        return math.inf
    available = re.search(r"MemAvailable: +(\d+)", meminfo.read_text())
    if not available:
        return math.inf
    return 1024 * int(available[1])


def _free_in_container() -> float:
    cgroup = Path("/sys/fs/cgroup")
    if not (cgroup / "memory.max").exists():
        return math.inf
    limit = (cgroup / "memory.max").read_text().strip()
    if not limit.isdigit():
        return math.inf

    anonymous = re.search(r"^anon (\d+)", (cgroup / "memory.stat").read_text(), re.MULTILINE)
    used = int(anonymous[1]) if anonymous else 0
    return int(limit) - used
