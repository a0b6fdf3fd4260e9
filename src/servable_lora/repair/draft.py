"""An adapter in memory, while it is being repaired."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from servable_lora import atomic
from servable_lora.model.adapter import SAFETENSORS_FILE, WEIGHTS_FILES
from servable_lora.model.config import CONFIG_FILE, LoraConfig, parse_config
from servable_lora.model.evidence import Repair
from servable_lora.model.weights import Tensor
from servable_lora.repair import arrays
from servable_lora.repair.arrays import Array
from servable_lora.rules import Case, judge


class RefusalError(Exception):
    """A repair that would be a guess."""

    def __init__(self, reason: str, alternative: str) -> None:
        super().__init__(reason)
        self.reason, self.alternative = reason, alternative


@dataclass
class Draft:
    source: Case
    """The adapter as it was found, with its base and target."""
    fields: dict[str, Any]
    tensors: dict[str, Array]
    repairs: list[Repair] = field(default_factory=list)
    _summaries: dict[int, tuple[Array, Tensor]] = field(default_factory=dict)

    @property
    def config(self) -> LoraConfig:
        return parse_config(self.fields)

    def did(self, name: str, detail: str) -> None:
        self.repairs.append(Repair(name, detail))

    def case(self) -> Case:
        """For the rules to judge it as it now stands."""
        known = self._summaries
        self._summaries = {id(a): known.get(id(a)) or (a, arrays.summary(a)) for a in self.tensors.values()}
        others = (name for name in self.source.adapter.neighbours if name not in WEIGHTS_FILES)
        adapter = dataclasses.replace(
            self.source.adapter,
            config=self.config,
            tensors={key: self._summaries[id(array)][1] for key, array in self.tensors.items()},
            weights_file=SAFETENSORS_FILE,
            neighbours=(*others, CONFIG_FILE, SAFETENSORS_FILE),
            errors={},
            stray=None,
            folder_error=None,
        )
        return dataclasses.replace(self.source, adapter=adapter, recorded_files=None, smoke=None, true_copies={})

    def faults(self) -> set[str]:
        return {finding.rule for finding in judge(self.case()) if finding.severity == "error"}

    def rename(self, new_names: Mapping[str, str]) -> None:
        renamed: dict[str, Array] = {}
        for key, array in self.tensors.items():
            if not arrays.same(renamed.setdefault(name := new_names.get(key, key), array), array):
                raise RefusalError(f"Two different tensors both stand for {name}.", "Save one adapter to a file.")
        self.tensors = renamed

    def save(self, folder: Path) -> None:
        """An old config goes first and the new one comes last, so that no moment shows a mixture."""
        (folder / CONFIG_FILE).unlink(missing_ok=True)
        arrays.save(folder / SAFETENSORS_FILE, self.tensors)
        atomic.write(folder / CONFIG_FILE, (json.dumps(self.fields, indent=2, sort_keys=True) + "\n").encode())
