"""Write a full model with the adapter in its weights, one tensor at a time."""

import functools
import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from servable_lora.artifacts.evidence import MOSTLY_KEPT, Repair, RepairKind
from servable_lora.errors import RefusalError
from servable_lora.formats.scanning import Digest
from servable_lora.formats.stored import FLOAT_BYTES, StoredTensor
from servable_lora.repair import arrays, model_files, rounding
from servable_lora.repair.arrays import LazyArray, as_float
from servable_lora.repair.base_weights import BaseWeights
from servable_lora.repair.editable import EditableAdapter
from servable_lora.repair.merge_plan import Change, MergePlan
from servable_lora.rules import (
    prompt_rules,
)

_PROMPT_FAULTS = (
    prompt_rules.untrained_stop_token,
    prompt_rules.broken_chat_template,
    prompt_rules.no_chat_template,
    prompt_rules.other_tool_prompt,
    prompt_rules.partial_chat_template,
)
"""A merged model would have these faults too, and its manifest would no longer show them."""


class Merge:
    """A planned merge. Creating one raises `RefusalError` if no exact merge is possible."""

    def __init__(self, adapter: EditableAdapter, initial: Mapping[str, LazyArray] | None, dtype: str | None) -> None:
        self._adapter = adapter
        self._base = BaseWeights(adapter.source)
        self.dtype = dtype

        base = adapter.source.base
        if base and base.quantization and self._base.entries:
            raise RefusalError(
                "The base model is quantized.", "Pass the unquantized one with --base, and quantize the result."
            )
        plan = MergePlan(adapter, self._base, initial)
        prompt_faults = [problem for rule in _PROMPT_FAULTS for problem in rule.function(adapter.check)]
        if prompt_faults:
            raise RefusalError(prompt_faults[0].message, prompt_faults[0].remedy.text)
        self._changes = plan.changes
        self._tied_head = plan.tied_head
        self._vocab_size = plan.vocab_size

        sampled_keys = {self._base.key(f"{module}.weight") for module in plan.sample}
        self._kept, self._kept_in = self._measure(sampled_keys)
        self._too_coarse: str | None = None
        """The base model's type, if rounding to it would have lost too much of the update."""
        if dtype is None and self._kept.get(self._kept_in, 1) < MOSTLY_KEPT:
            self._too_coarse = self._kept_in
            self._kept_in = "float32"
            self.dtype = "float32"

    def _measure(self, sampled: set[str | None]) -> tuple[dict[str, float], str]:
        """Return the share of the update that survives in each type, and the type that will be written."""
        entries = self._base.entries
        changed = [key for key, change in self._changes.items() if key in entries and not change.is_none]
        base_dtypes = [arrays.dtype_of(entries[key]).name for key in changed]
        coarsest_dtype = max(base_dtypes, default="", key=lambda name: "16" in name)

        chosen = changed
        if sampled:
            chosen = [key for key in changed if key in sampled or not self._changes[key].update]
        step = len(chosen) // 64 + 1
        samples = (self._changes[key].sample(entries[key]) for key in chosen[::step])
        return rounding.kept_shares(filter(None, samples)), self.dtype or coarsest_dtype

    def write(self, out: Path) -> dict[str, Digest]:
        """Write the model into `out`, and return the digests of its weights files."""
        head = self._tied_head
        untied = False
        if head is not None:
            embedding = self._changes[self._base.embedding or ""]
            untied = not _stay_equal(embedding, self._changes[head])
        if head and not untied and head not in self._base.entries:
            del self._changes[head]

        files = self._weights_files()
        digests = {name: arrays.write_and_hash(out / name, tensors) for name, tensors in files.items()}
        if len(files) > 1:
            weight_map = {key: name for name, tensors in files.items() for key in tensors}
            total_size = sum(digest.size for digest in digests.values())
            index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
            (out / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

        assert self._base.folder is not None
        model_files.write(
            self._adapter.source, self._base.folder, out, vocab_size=self._vocab_size, untied=untied, dtype=self.dtype
        )
        self._adapter.repairs.append(Repair(RepairKind.MERGE.value, self._describe(), self._kept))
        return digests

    def _weights_files(self) -> dict[str, dict[str, LazyArray]]:
        """Return the merged tensors by file name. They are divided between files as in the base model."""
        base = self._base
        shards: dict[Path, dict[str, LazyArray]] = defaultdict(dict)
        for key, change in self._changes.items():
            entry = base.entries.get(key) or base.entries[base.embedding or ""]
            dtype = self._written_dtype(entry)
            shards[entry.path][key] = LazyArray(dtype, change.start.shape, functools.partial(change.apply, dtype))

        if len(shards) == 1:
            (tensors,) = shards.values()
            return {"model.safetensors": tensors}
        return {
            f"model-{number:05}-of-{len(shards):05}.safetensors": tensors
            for number, tensors in enumerate(shards.values(), start=1)
        }

    def _written_dtype(self, entry: StoredTensor) -> np.dtype[np.generic]:
        if self.dtype and entry.dtype in FLOAT_BYTES:
            return rounding.DTYPES[self.dtype]
        return arrays.dtype_of(entry)

    def _describe(self) -> str:
        changed = sum(not change.is_none for change in self._changes.values())
        detail = f"Merged the adapter into {changed} of the base model's {len(self._changes)} tensors."
        if self._kept_in in self._kept:
            detail += f" {self._kept[self._kept_in]:.1%} of the update survives rounding to {self._kept_in}."
        if self._too_coarse:
            detail += f" The base model's {self._too_coarse} would have kept only {self._kept[self._too_coarse]:.1%}."
        return detail


def _stay_equal(embedding: Change, head: Change) -> bool:
    if embedding.update or head.update:
        return False
    if embedding.is_none and head.is_none:
        return True
    dtype = np.dtype(np.float32)
    return arrays.same(as_float(embedding.apply(dtype)), as_float(head.apply(dtype)))
