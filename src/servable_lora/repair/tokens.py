"""Converting PEFT's `trainable_token_indices`, which replaces rows of the embedding, to LoRA with a rank for each."""

import numpy as np

from servable_lora.artifacts import keys
from servable_lora.errors import RefusalError
from servable_lora.formats.stored import read_row
from servable_lora.repair import updates
from servable_lora.repair.arrays import Array, LazyArray, as_float
from servable_lora.repair.base_weights import BaseWeights, wrong_shape
from servable_lora.repair.editable import EditableAdapter
from servable_lora.repair.updates import Update
from servable_lora.text import count

ROWS = ".token_adapter.trainable_tokens_delta"  # despite its name, it holds the new rows themselves


def trained_ids(adapter: EditableAdapter, key: str) -> list[int]:
    module, ids = key.removesuffix(ROWS), adapter.fields.get("trainable_token_indices")
    if isinstance(ids, dict):  # a tied head has the embedding's
        ids = next((ids[name] for name in ids if module.endswith(name)), next(iter(ids.values())))
    valid = [each for each in ids if type(each) is int and each >= 0] if isinstance(ids, list) else []
    if valid != ids or len(set(valid)) < len(valid) or adapter.tensors[key].shape[:1] != (len(valid),):
        raise RefusalError("trainable_token_indices does not fit the saved rows.", "Use the run's own config.")
    return valid


def convert(adapter: EditableAdapter, base_weights: BaseWeights) -> None:
    changes: dict[str, Update] = {}
    tensors = dict(adapter.tensors)
    for key in [key for key in tensors if key.endswith(ROWS)]:
        module, ids = keys.without_prefix(key.removesuffix(ROWS)), trained_ids(adapter, key)
        if (entry := base_weights.find(f"{module}.weight")) is None:
            raise RefusalError("Converting trained tokens needs the base model's weights.", "Download them.")
        copy = tensors.pop(key.replace(ROWS, ".token_adapter.base_layer.weight"), None)
        rows = [row for number in ids if (row := read_row(entry, number)) is not None]
        if len(rows) < len(ids) or (copy and not copy.equals(LazyArray.in_file(entry))):
            return  # the vocabulary has changed, which takes a merge
        if (trained := as_float(tensors.pop(key).load())).shape != (len(ids), entry.shape[1]):
            raise wrong_shape(module)
        difference, chosen = trained - np.stack(rows).astype(adapter.tensors[key].dtype), _one_hot(ids, entry.shape[0])
        on_head = Update(difference[None], chosen.T[None], 1.0)
        if module.endswith("lm_head"):
            changes[module] = on_head
            continue
        changes[module] = Update(chosen[None], difference.T[None], 1.0, embedding=True)
        if base_weights.is_tied_head("lm_head.weight") and not any("lm_head" in key for key in adapter.tensors):
            changes["lm_head"] = on_head  # PEFT keeps such a head tied
    if not changes:
        raise RefusalError("The trained tokens were not saved.", "Rebuild them from a checkpoint, with --shards.")
    if base_weights.is_tied_head("lm_head.weight") and any("lm_head" in p.module for p in adapter.check.adapter.pairs):
        return  # how PEFT combines the two depends on its version
    adapter.tensors = tensors
    adapter.fields |= {"trainable_token_indices": None}
    updates.pack(adapter, changes)
    number = max(update.rank for update in changes.values())
    adapter.record("token-lora", f"Converted {count(number, 'trained token')} to LoRA on {' and '.join(changes)}.")


def _one_hot(ids: list[int], size: int) -> Array:
    rows = np.zeros((len(ids), size), np.float32)
    rows[range(len(ids)), ids] = 1
    return rows
