"""Turning what `scripts/record_release.py` has seen into the record of a release."""

from pathlib import Path
from typing import Any

from servable_lora.engines.record_files import Record
from servable_lora.engines.recorder import Recorder
from servable_lora.engines.vllm import records


def _as_record(seen: dict[str, Any], earlier: Record) -> Record:
    found = seen["architectures"]
    for name in found.keys() & earlier.architectures.keys():
        _use_forward_pass(earlier.architectures[name].get("layout", {}), found[name].get("layout"))
    return Record(found, seen["flags"], {"quantizations": seen["quantizations"]})


def _use_forward_pass(earlier: dict[str, Any], layout: dict[str, Any] | None) -> None:
    """A model can bypass a layer that has LoRA. What a forward pass did not confirm in the last release is unknown."""
    if not (layout and earlier.get("forward_pass")):
        return
    modules, confirmed = layout["modules"], set(earlier["modules"]["applied"])
    wrapped, doubtful = set(modules["applied"]), set(layout.pop("unconfirmed", ()))
    applied = (wrapped - set(earlier["modules"].get("ignored", ()))) | (doubtful & confirmed)
    modules["applied"] = sorted(applied)
    if unconfirmed := (wrapped | doubtful) - applied:
        layout["unconfirmed"] = sorted(unconfirmed)


RECORDER = Recorder(
    Path(__file__).parent / "scripts/record_release.py", list, _as_record, records.SHIPPED, records.OWN_FOLDER
)
