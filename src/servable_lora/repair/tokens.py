"""Convert PEFT's `trainable_token_indices`, which replaces rows of the embedding, to LoRA with one rank per row."""

import numpy as np

from servable_lora.artifacts import keys
from servable_lora.artifacts.evidence import RepairKind
from servable_lora.errors import RefusalError
from servable_lora.formats.stored import StoredTensor, read_row
from servable_lora.repair import updates
from servable_lora.repair.arrays import Array, LazyArray, as_float
from servable_lora.repair.base_weights import BaseWeights, wrong_shape
from servable_lora.repair.editable import EditableAdapter
from servable_lora.repair.updates import Update
from servable_lora.text import count

ROWS = ".token_adapter.trainable_tokens_delta"  # despite its name, it holds the new rows themselves


def trained_ids(adapter: EditableAdapter, key: str) -> list[int]:
    """Return the ids of the tokens whose new rows are in the tensor `key`."""
    module = key.removesuffix(ROWS)
    ids = adapter.fields.get("trainable_token_indices")
    if isinstance(ids, dict):
        ids = _entry_for(module, ids)

    valid = []
    if isinstance(ids, list):
        valid = [token_id for token_id in ids if type(token_id) is int and token_id >= 0]
    has_duplicates = len(set(valid)) < len(valid)
    has_a_row_for_each = adapter.tensors[key].shape[:1] == (len(valid),)
    if valid != ids or has_duplicates or not has_a_row_for_each:
        raise RefusalError("trainable_token_indices does not fit the saved rows.", "Use the run's own config.")
    return valid


def _entry_for(module: str, ids_by_module: dict[str, object]) -> object:
    for name, ids in ids_by_module.items():
        if module.endswith(name):
            return ids
    return next(iter(ids_by_module.values()), None)  # a tied head has the embedding's


def convert(adapter: EditableAdapter, base_weights: BaseWeights) -> None:
    has_tied_head = base_weights.is_tied_head("lm_head.weight")
    changes: dict[str, Update] = {}
    tensors = dict(adapter.tensors)
    for key in adapter.tensors:
        if not key.endswith(ROWS):
            continue
        module = keys.without_prefix(key.removesuffix(ROWS))
        ids = trained_ids(adapter, key)
        entry = base_weights.find(f"{module}.weight")
        if entry is None:
            raise RefusalError("Converting trained tokens needs the base model's weights.", "Download them.")

        copy = tensors.pop(key.replace(ROWS, ".token_adapter.base_layer.weight"), None)
        base_rows = _read_rows(entry, ids)
        if len(base_rows) < len(ids) or (copy and not copy.equals(LazyArray.in_file(entry))):
            return  # the vocabulary has changed, which takes a merge
        trained_rows = as_float(tensors.pop(key).load())
        if trained_rows.shape != (len(ids), entry.shape[1]):
            raise wrong_shape(module)

        difference = trained_rows - np.stack(base_rows).astype(adapter.tensors[key].dtype)
        one_hot = _one_hot(ids, entry.shape[0])
        on_head = Update(difference[None], one_hot.T[None], 1.0)
        if module.endswith("lm_head"):
            changes[module] = on_head
            continue
        changes[module] = Update(one_hot[None], difference.T[None], 1.0, embedding=True)
        if has_tied_head and not any("lm_head" in name for name in adapter.tensors):
            changes["lm_head"] = on_head  # PEFT keeps such a head tied

    if not changes:
        raise RefusalError("The trained tokens were not saved.", "Rebuild them from a checkpoint, with --shards.")
    if has_tied_head and any("lm_head" in pair.module for pair in adapter.check.adapter.pairs):
        return  # how PEFT combines the two depends on its version

    adapter.tensors = tensors
    adapter.fields |= {"trainable_token_indices": None}
    updates.pack(adapter, changes)
    token_count = max(update.rank for update in changes.values())
    adapter.record(
        RepairKind.TOKEN_LORA, f"Converted {count(token_count, 'trained token')} to LoRA on {' and '.join(changes)}."
    )


def _read_rows(entry: StoredTensor, ids: list[int]) -> list[Array]:
    """Return the rows of these tokens, leaving out those that the matrix does not have."""
    rows = [read_row(entry, token_id) for token_id in ids]
    return [row for row in rows if row is not None]


def _one_hot(ids: list[int], size: int) -> Array:
    rows = np.zeros((len(ids), size), np.float32)
    rows[range(len(ids)), ids] = 1
    return rows
