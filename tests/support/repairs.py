"""Running `fix`, and working out an adapter's update without the package's help."""

import math
import re

from servable_lora import fix
from tests.support.adapters import Folder


def fixed(folder, out, **options):
    """The result's folder, and the names of the repairs. It must be servable."""
    (report,) = fix(folder, out=out, **options).adapters
    assert report.verdict == "servable", report.findings
    return Folder(out), [repair.name for repair in report.repairs]


def refusal(folder, out, **options):
    (report,) = fix(folder, out=out, **options).adapters
    assert (report.verdict, out.exists()) == ("unservable", False)
    return " ".join(f"{finding.message} {finding.remedy}" for finding in report.findings)


def dense_updates(adapter):
    """By module. Only for an adapter with plain names, and no fused experts."""
    config, tensors, updates = adapter.config, adapter.tensors, {}
    for key in (key for key in tensors if key.endswith(".lora_A.weight")):
        module = key.removesuffix(".lora_A.weight")
        a, b = tensors[key].double(), tensors[f"{module}.lora_B.weight"].double()
        alphas = (alpha for name, alpha in config["alpha_pattern"].items() if re.search(rf"\.({name})$", module))
        updates[module] = (
            next(alphas, config["lora_alpha"]) / (math.sqrt(len(a)) if config["use_rslora"] else len(a)) * b @ a
        )
    return updates
