"""Turning what `scripts/record_release.py` has seen into the record of a release."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from servable_lora.artifacts import keys
from servable_lora.engines.record_files import Record
from servable_lora.engines.recorder import Recorder
from servable_lora.engines.sglang import layers, records


def _request(architectures: Sequence[str]) -> object:
    names = {"packed": [*layers.PACKED.values()], "expert_parts": layers.EXPERT_PARTS, "tower": keys.TOWER.pattern}
    return {"architectures": architectures, "known": [*records.layouts(max(records.SHIPPED))], "names": names}


def _as_record(seen: dict[str, Any], _earlier: Record) -> Record:
    return Record({name: _layout(each) for name, each in seen["architectures"].items()}, seen["flags"], {})


def _layout(seen: dict[str, Any]) -> dict[str, Any]:
    supports, more = _supports(seen["layers"]), dict[str, Any]()
    if seen.get("fails_with_all"):
        more["fails_with_all"] = True
        supports |= dict.fromkeys(layers.EMBEDDINGS.values(), "rejected")
    if supports.pop(layers.EXPERTS, None) == "applied":
        more["experts"] = {"modules": [layers.EXPERTS], "parts": layers.EXPERT_PARTS}
    tied = _supports(seen.get("when_tied", seen["layers"]))
    changed = {name: tied.get(name) for name in layers.EMBEDDINGS.values() if tied.get(name) != supports.get(name)}
    if changed and "when_tied" in seen:
        more["when_tied"] = changed
    kinds = sorted(filter(None, {*supports.values()}))
    modules = {kind: sorted(name for name in supports if supports[name] == kind) for kind in kinds}
    return {"modules": modules, "targets": seen["targets"], **more}


def _supports(effects: dict[str, str | None]) -> dict[str, str | None]:
    named = {keys.any_layer(layers.usual_name(module)): effect for module, effect in effects.items()}
    return named | {name: "embedding" for name in layers.EMBEDDINGS.values() if named.get(name) == "applied"}


RECORDER = Recorder(
    Path(__file__).parent / "scripts/record_release.py", _request, _as_record, records.SHIPPED, records.OWN_FOLDER
)
