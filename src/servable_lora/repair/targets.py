"""Repairs for an engine that joins projections and reads `target_modules`.

They add zeros for the missing projections, and make `target_modules` a plain list.
"""

import numpy as np

from servable_lora.artifacts.evidence import RepairKind
from servable_lora.repair import updates
from servable_lora.repair.editable import EditableAdapter
from servable_lora.repair.updates import Update
from servable_lora.rules import Conversion
from servable_lora.rules.coverage import missing_projections
from servable_lora.text import count, some

_USUAL_PARTS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def fill_projections(adapter: EditableAdapter) -> None:
    check = adapter.check
    if Conversion.FILL_PROJECTIONS not in check.judgement.conversions:
        return

    first_key = check.adapter.pairs[0].keys[0]
    dtype = adapter.tensors[first_key].dtype
    scale = check.config.scale() or 1.0
    zeros = {}
    for name, shape in missing_projections(check).items():
        if shape:
            a = np.zeros((1, 1, shape[1]), dtype)
            b = np.zeros((1, shape[0], 1), dtype)
            zeros[name] = Update(a, b, scale)

    if zeros:
        updates.pack(adapter, zeros)
        adapter.record(
            RepairKind.FILL_PROJECTIONS, f"Added zeros for {count(len(zeros), 'projection')} ({some(list(zeros), 1)})."
        )


def list_targets(adapter: EditableAdapter) -> None:
    if Conversion.LIST_TARGETS in adapter.check.judgement.conversions:
        updates.update_target_modules(adapter)
        listed = {_USUAL_PARTS.get(name, name) for name in adapter.fields["target_modules"]}
        adapter.fields |= {"target_modules": sorted(listed)}
        adapter.record(RepairKind.LIST_TARGETS, "Listed the adapter's modules in target_modules.")


def tidy_files(adapter: EditableAdapter) -> None:
    if Conversion.REWRITE_FILES in adapter.check.judgement.conversions:
        adapter.fields |= {"peft_type": "LORA", "r": adapter.check.config.r}
        adapter.record(RepairKind.STANDARD_CONFIG, "Wrote peft_type and r as PEFT does.")
    elif not adapter.repairs and Conversion.REWRITE_FILES in adapter.source.judgement.conversions:
        kept = adapter.check.adapter.file_names
        left_out = [name for name in adapter.source.adapter.file_names if name not in kept]
        adapter.record(RepairKind.LEAVE_OUT_FILES, f"Left out {some(left_out)}.")
