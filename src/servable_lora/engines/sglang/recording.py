"""Turning what `scripts/record_release.py` has seen into the record of a release."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from servable_lora.artifacts import keys
from servable_lora.engines.record_files import Record, Recorder
from servable_lora.engines.sglang import layers, records


def _request(architectures: Sequence[str]) -> object:
    names = {"packed": list(layers.PACKED.values()), "expert_parts": layers.EXPERT_PARTS, "tower": keys.TOWER.pattern}
    known = list(records.layouts(max(records.SHIPPED)))
    return {"architectures": architectures, "known": known, "names": names}


def _as_record(seen: dict[str, Any], _earlier: Record) -> Record:
    layouts = {name: _layout(architecture) for name, architecture in seen["architectures"].items()}
    return Record(layouts, seen["flags"], {})


def _layout(seen: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of an `SglangLayout`, from what the script has seen of one architecture."""
    supports = _supports(seen["layers"])
    optional_fields: dict[str, object] = {}

    if seen.get("fails_with_all"):
        optional_fields["fails_with_all"] = True
        for name in layers.EMBEDDINGS.values():
            supports[name] = "rejected"

    expert_support = supports.pop(layers.EXPERTS, None)
    if expert_support == "applied":
        optional_fields["experts"] = {"modules": [layers.EXPERTS], "parts": layers.EXPERT_PARTS}

    if "when_tied" in seen:
        tied = _supports(seen["when_tied"])
        changed = {name: tied.get(name) for name in layers.EMBEDDINGS.values() if tied.get(name) != supports.get(name)}
        if changed:
            optional_fields["when_tied"] = changed

    modules = {}
    for kind in sorted({support for support in supports.values() if support}):
        modules[kind] = sorted(name for name, support in supports.items() if support == kind)
    return {"modules": modules, "targets": seen["targets"], **optional_fields}


def _supports(effects: dict[str, str | None]) -> dict[str, str | None]:
    """Return what SGLang does with LoRA on each layer, under the names that a layout uses."""
    supports = {keys.any_layer(layers.usual_name(module)): effect for module, effect in effects.items()}
    for name in layers.EMBEDDINGS.values():
        if supports.get(name) == "applied":
            supports[name] = "embedding"
    return supports


RECORDER = Recorder(
    Path(__file__).parent / "scripts/record_release.py", _request, _as_record, records.SHIPPED, records.OWN_FOLDER
)
