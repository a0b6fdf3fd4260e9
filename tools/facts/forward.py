"""Add to the newest record which layers a forward pass through vLLM's GPU kernels calls.

    python -m tools.facts.forward [MODEL_TYPE ...]      (or: make forward)

It runs the tests' tiny models. `tests/differential/test_kernels.py` then compares them with PEFT.
"""

import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from servable_lora.artifacts import keys
from servable_lora.engines.record_files import Record
from servable_lora.engines.vllm import records
from tests.support import forward

FILE = records.SHIPPED[max(records.SHIPPED)]


def main(*names: str) -> None:
    record = Record.read(FILE)
    with tempfile.TemporaryDirectory() as scratch:
        bases = {name: forward.save(name, Path(scratch, name)) for name in names or forward.NAMES}
        replies = forward.run([forward.job(name, base, []) for name, base in bases.items()], Path(scratch))
        for base, (reply,) in zip(bases.values(), replies, strict=True):
            (architecture,) = json.loads((base / "config.json").read_text())["architectures"]
            _confirm(record.architectures[architecture]["layout"], reply["called"])
    record.write(FILE)


def _confirm(layout: dict, called: dict[str, bool]) -> None:
    kinds = defaultdict(set)
    for name, was_called in called.items():
        kinds[keys.any_layer(name)].add(was_called)
    modules = layout["modules"]
    unconfirmed = layout.pop("unconfirmed", [])
    for name in (name for name in [*modules["applied"], *unconfirmed] if name in kinds):
        (modules["applied"] if name in modules["applied"] else unconfirmed).remove(name)
        if len(kinds[name]) == 1:  # otherwise it depends on the block, and stays unknown
            support = "applied" if True in kinds[name] else "ignored"
            modules[support] = sorted([*modules.get(support, ()), name])
    layout |= {"forward_pass": True} | ({"unconfirmed": unconfirmed} if unconfirmed else {})


if __name__ == "__main__":
    main(*sys.argv[1:])
