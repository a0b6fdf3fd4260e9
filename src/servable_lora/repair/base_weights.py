"""The base model's own tensors, and removing from an adapter what has no effect."""

from collections.abc import Iterator
from pathlib import Path

from servable_lora.artifacts import keys
from servable_lora.artifacts.base_lookup import local_folder
from servable_lora.artifacts.base_model import input_embedding, read_entries
from servable_lora.errors import RefusalError
from servable_lora.formats.stored import StoredTensor
from servable_lora.repair import updates
from servable_lora.repair.arrays import LazyArray
from servable_lora.repair.editable import EditableAdapter
from servable_lora.repair.names import other_names
from servable_lora.rules import CheckInput, Target
from servable_lora.text import count, some

USE_TRAINED_BASE = "Pass the base model that was trained on with --base."


def wrong_shape(name: str) -> RefusalError:
    return RefusalError(f"{name} does not have the shape that it has in the base model.", USE_TRAINED_BASE)


class BaseWeights:
    """The base model's weights. Empty unless they are on this machine."""

    def __init__(self, check: CheckInput[Target]) -> None:
        self._check = check
        self.folder: Path | None = local_folder(check.base.id, check.base.revision) if check.base else None
        self.entries = read_entries(self.folder) if self.folder else {}
        self.embedding = input_embedding(self.entries)
        self._owners = {
            check.layers.served_name(owner): owner for owner in {key.rpartition(".")[0] for key in self.entries}
        }

    def owner(self, module: str) -> str | None:
        """What the base model's files call a module of the trained model."""
        names = [*other_names(module), module.partition(".")[2]]  # some checkpoints lack the first level
        return next(filter(None, (self._owners.get(self._check.layers.served_name(name)) for name in names)), None)

    def key(self, name: str) -> str | None:
        """The same for a tensor. A head that is tied to the embedding may have none."""
        module, _, leaf = keys.without_prefix(name).rpartition(".")
        key = f"{self.owner(module.removesuffix('.base_layer'))}.{leaf}"
        return key if key in self.entries else None

    def is_tied_head(self, name: str) -> bool:
        tied = self._check.base is not None and self._check.base.tied_embeddings
        return tied and name.endswith(("lm_head.weight", "lm_head.base_layer.weight"))

    def find(self, name: str) -> StoredTensor | None:
        return self.entries.get((self.embedding if self.is_tied_head(name) else self.key(name)) or "")


def drop_copies(adapter: EditableAdapter, base_weights: BaseWeights) -> None:
    """Remove full weights that equal the base model's, and then the config entries that list them."""
    whole = [key for key in adapter.tensors if ".lora_" not in key and not keys.is_head(key)]
    copies = {
        k for k in whole if (entry := base_weights.find(k)) and adapter.tensors[k].equals(LazyArray.in_file(entry))
    }
    if copies:
        adapter.tensors = {key: array for key, array in adapter.tensors.items() if key not in copies}
        adapter.record("drop-copies", f"Removed copies of base weights: {some(sorted(map(keys.short, copies)))}.")
    if base_weights.entries and (settings := dict(_unused_settings(adapter, base_weights, copies))):
        adapter.fields |= settings
        adapter.record("drop-settings", f"Removed the entries of {' and '.join(settings)} that have no trained tensor.")


def _unused_settings(
    adapter: EditableAdapter, base_weights: BaseWeights, dropped: set[str]
) -> Iterator[tuple[str, object]]:
    def is_unused(part: str) -> bool:
        """No tensor is left for it, and none has been lost."""
        held, was_held, exists = (
            any(part in f".{key}." for key in names) for names in (adapter.tensors, dropped, base_weights.entries)
        )
        return not held and (was_held or not (exists or "lm_head" in part))

    config = adapter.check.config
    modules = [name for name in config.modules_to_save or () if not is_unused(f"{name}.")]
    has_lost_its_head = not modules and config.task_type not in (None, "CAUSAL_LM")
    if config.modules_to_save and modules != config.modules_to_save and not has_lost_its_head:
        yield "modules_to_save", modules or None
    if config.bias != "none" and is_unused(".bias."):
        yield "bias", "none"


def drop_zero_pairs(adapter: EditableAdapter) -> None:
    """Remove modules with a zero update, on layers that vLLM would reject, ignore or need a flag for."""
    check = adapter.check
    zero = [
        placed.pair
        for placed in check.layers.placements
        if placed.zero
        and (
            placed.support in ("tower", "rejected", "ignored")
            or (not placed.support and keys.is_tower(placed.pair.module))
        )
    ]
    if zero and len(zero) < len(check.adapter.pairs):
        dropped = {key for pair in zero for key in pair.keys}
        adapter.tensors = {key: array for key, array in adapter.tensors.items() if key not in dropped}
        updates.update_target_modules(adapter)
        adapter.record(
            "drop-zero",
            f"Removed {count(len(zero), 'module')} with a zero update ({some([p.module for p in zero], 1)}).",
        )
