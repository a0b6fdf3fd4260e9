"""Turning what `scripts/record_release.py` has seen into the record of a release."""

from pathlib import Path
from typing import Any, NamedTuple

from packaging.version import Version

from servable_lora.engines.record_files import Record
from servable_lora.engines.vllm import records
from servable_lora.errors import UsageError

SCRIPT = Path(__file__).parent / "scripts" / "record_release.py"


class Recorded(NamedTuple):
    file: Path
    earlier: Version | None
    changes: list[str]
    unknown: dict[str, str]
    """Why an architecture could not be imported or built."""


def own_folder(installed: str) -> Path:
    if Version(Version(installed).base_version) in records.SHIPPED:
        raise UsageError(f"servable-lora already knows vLLM {installed}, and would not use another record of it.")
    return records.OWN_FOLDER


def keep(seen: dict[str, Any], folder: Path, *, is_whole: bool) -> Recorded:
    """A part of the architectures is added to what the folder has for that release."""
    version, found = Version(Version(seen["version"]).base_version), seen["architectures"]
    earlier = max((known for known in records.SHIPPED if known < version), default=None)
    then, file = Record.read(records.SHIPPED[earlier]) if earlier else Record({}, {}, {}), folder / f"{version}.json"
    for name in found.keys() & then.architectures.keys():
        _use_forward_pass(then.architectures[name].get("layout", {}), found[name].get("layout"))
    now = Record(found, seen["flags"], {"quantizations": seen["quantizations"]})
    if not is_whole:
        then.architectures = {name: each for name, each in then.architectures.items() if name in found}
    changes = list(now.changes(then)) if earlier else []
    now.architectures = found if is_whole else Record.read(file).architectures | found
    now.write(file)
    return Recorded(file, earlier, changes, seen["unknown"])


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
