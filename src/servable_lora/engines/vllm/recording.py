"""Turning what `scripts/record_release.py` has seen into the record of a release."""

from pathlib import Path
from typing import Any

from servable_lora.engines.record_files import Record, Recorder
from servable_lora.engines.vllm import records


def _as_record(seen: dict[str, Any], earlier: Record) -> Record:
    architectures = seen["architectures"]
    for name in architectures.keys() & earlier.architectures.keys():
        earlier_layout = earlier.architectures[name].get("layout", {})
        _use_forward_pass(earlier_layout, architectures[name].get("layout"))
    others = {name: seen[name] for name in ("quantizations", "transformers", "refusals")}
    return Record(architectures, seen["flags"], others)


def _use_forward_pass(earlier: dict[str, Any], layout: dict[str, Any] | None) -> None:
    """Correct `layout` in place with what a forward pass showed in the earlier release.

    A model can bypass a layer that has LoRA, so a layer that the forward pass did not confirm counts as unknown.
    """
    if not layout or not earlier.get("forward_pass"):
        return

    confirmed = set(earlier["modules"]["applied"])
    bypassed = set(earlier["modules"].get("ignored", ()))
    wrapped = set(layout["modules"]["applied"])
    doubtful = set(layout.pop("unconfirmed", ()))

    applied = (wrapped - bypassed) | (doubtful & confirmed)
    layout["modules"]["applied"] = sorted(applied)

    unconfirmed = (wrapped | doubtful) - applied
    if unconfirmed:
        layout["unconfirmed"] = sorted(unconfirmed)


RECORDER = Recorder(
    Path(__file__).parent / "scripts/record_release.py", list, _as_record, records.SHIPPED, records.OWN_FOLDER
)
