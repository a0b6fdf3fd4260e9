"""Running `fix`, and working out an adapter's update without the package's help."""

import math
import re
import shlex
from pathlib import Path

import torch.distributed.checkpoint
from click.testing import CliRunner

from servable_lora import fix
from servable_lora.cli import app
from tests.support.adapters import Folder


def fixed(folder, out, **options):
    """The result's folder, and the names of the repairs. It must be servable."""
    (report,) = fix(folder, out=out, **options).adapters
    assert report.verdict == "servable", report.findings
    return Folder(out), [repair.name for repair in report.repairs]


def refusal(folder, out, **options):
    (report,) = fix(folder, out=out, **options).adapters
    assert report.verdict == "unservable"
    assert not out.exists()
    return " ".join(f"{finding.message} {finding.remedy}" for finding in report.findings)


def printed_repair(*words):
    """The words after `servable-lora` in the repair command that `verify` prints, if it prints one."""
    lines = CliRunner().invoke(app, ["verify", *map(str, words)], catch_exceptions=False).stdout.splitlines()
    return next((shlex.split(line)[1:] for line in lines if line.startswith("  servable-lora fix ")), None)


def run_printed_repair(*words):
    """The command, and the folder that it wrote."""
    command = printed_repair(*words)
    assert command, "no repair command was printed"
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert result.exit_code == 0, (command, result.output)
    return command, Path(command[-1]).absolute()


def save_fsdp_shards(adapter, **others):
    state = {name.replace(".weight", ".default.weight"): tensor for name, tensor in adapter.tensors.items()}
    torch.distributed.checkpoint.save({"model": state | others}, checkpoint_id=adapter.path / "pytorch_model_fsdp_0")
    return adapter.path / "pytorch_model_fsdp_0"


def dense_updates(adapter):
    """By module. Only for an adapter with plain names, and no fused experts."""
    config = adapter.config
    tensors = adapter.tensors
    updates = {}
    for key in (key for key in tensors if key.endswith(".lora_A.weight")):
        module = key.removesuffix(".lora_A.weight")
        a = tensors[key].double()
        b = tensors[f"{module}.lora_B.weight"].double()
        alphas = (alpha for name, alpha in config["alpha_pattern"].items() if re.search(rf"\.({name})$", module))
        updates[module] = (
            next(alphas, config["lora_alpha"]) / (math.sqrt(len(a)) if config["use_rslora"] else len(a)) * b @ a
        )
    return updates
