"""An adapter while it is being repaired."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from servable_lora.artifacts.adapter import SAFETENSORS_FILE
from servable_lora.artifacts.evidence import Repair, RepairKind, find_repair
from servable_lora.artifacts.facts import AdapterFacts
from servable_lora.artifacts.lora_config import CONFIG_FILE, parse_config
from servable_lora.errors import RefusalError
from servable_lora.repair import arrays
from servable_lora.repair.arrays import LazyArray
from servable_lora.rules import Check
from servable_lora.storage import atomic


def is_kept(file: str) -> bool:
    """Whether the rules should count on this file being beside the result. New embeddings must not go unnoticed."""
    is_left_out = file.endswith((".safetensors", ".bin", ".pt", ".index.json", "added_tokens.json"))
    return file.startswith("new_embeddings.") or not is_left_out


@dataclasses.dataclass
class EditableAdapter:
    """An adapter's config and tensors, which the repairs edit.

    Always edit it by assigning to an attribute, with `=` or `|=`, so that `check` is built again.
    """

    found: Sequence[Check]
    """The adapter as it was found, with its base model, on each engine that is to serve the result."""
    fields: dict[str, Any]
    """The content of `adapter_config.json`."""
    tensors: dict[str, LazyArray]
    repairs: list[Repair]
    dry_run: bool = False
    """Whether only the names, shapes and config of the result are wanted. Such a result must not be saved."""

    turn: int = 0
    """Which of the engines it is being converted for."""

    def __setattr__(self, name: str, value: object) -> None:
        vars(self).pop("_edited", None)
        vars(self).pop("check", None)
        super().__setattr__(name, value)

    @property
    def facts(self) -> AdapterFacts:
        """Those of the adapter as it was found."""
        return self.found[0].facts

    @facts.setter
    def facts(self, facts: AdapterFacts) -> None:
        self.found = [check.with_facts(facts) for check in self.found]

    @property
    def source(self) -> Check:
        """The adapter as it was found, on the engine whose turn it is."""
        return dataclasses.replace(self.found[self.turn], keeps_saved_names=True)

    @cached_property
    def check(self) -> Check:
        """The adapter as it is now, on the engine whose turn it is."""
        return self.source.with_facts(self._edited).with_smoke(None)

    @property
    def checks(self) -> list[Check]:
        """The adapter as it is now, as each engine would read it."""
        return [check.with_facts(self._edited).with_smoke(None) for check in self.found]

    @cached_property
    def _edited(self) -> AdapterFacts:
        original = self.facts.adapter
        others = (name for name in original.file_names if is_kept(name))
        is_rebuilt = find_repair(self.repairs, RepairKind.REBUILD) is not None
        adapter = dataclasses.replace(
            original,
            config=parse_config(self.fields),
            tensors={key: array.summary for key, array in self.tensors.items()},
            weights_file=SAFETENSORS_FILE,
            file_names=(*others, CONFIG_FILE, SAFETENSORS_FILE),
            fields=self.fields,
            errors={},
            misnamed=None,
            added_token_ids=(),
            private_files=(),
            erased=() if is_rebuilt else original.erased,
            folder_error=None,
        )
        return dataclasses.replace(self.facts, adapter=adapter, recorded_files=None)

    def record(self, kind: RepairKind, detail: str) -> None:
        self.repairs.append(Repair(kind.value, detail))

    def rename(self, new_names: Mapping[str, str]) -> None:
        renamed: dict[str, LazyArray] = {}
        for key, array in self.tensors.items():
            name = new_names.get(key, key)
            first = renamed.setdefault(name, array)
            if first is not array and not first.equals(array):
                raise RefusalError(
                    f"Two different tensors would be named {name}.", "Save each adapter to its own file."
                )
        self.tensors = renamed

    def save(self, folder: Path) -> None:
        """Write the weights and the config into `folder`.

        The old config is removed first and the new one is written last, so the folder never holds a mixture.
        """
        assert not self.dry_run
        (folder / CONFIG_FILE).unlink(missing_ok=True)
        arrays.save(folder / SAFETENSORS_FILE, self.tensors)
        config_text = json.dumps(self.fields, indent=2, sort_keys=True) + "\n"
        atomic.write(folder / CONFIG_FILE, config_text.encode())
