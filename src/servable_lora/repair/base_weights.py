"""Find the base model's own tensors, and remove the parts of an adapter that have no effect."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from servable_lora.artifacts import keys
from servable_lora.artifacts.base_lookup import local_folder
from servable_lora.artifacts.base_model import input_embedding, read_entries
from servable_lora.artifacts.evidence import RepairKind
from servable_lora.errors import RefusalError
from servable_lora.formats.stored import StoredTensor
from servable_lora.repair import updates
from servable_lora.repair.arrays import LazyArray
from servable_lora.repair.editable import EditableAdapter
from servable_lora.repair.names import other_names
from servable_lora.rules import Check
from servable_lora.rules.placement import Placement
from servable_lora.text import count, some

USE_TRAINED_BASE = "Pass the base model that was trained on with --base."


def wrong_shape(name: str) -> RefusalError:
    return RefusalError(f"{name} does not have the shape that it has in the base model.", USE_TRAINED_BASE)


class BaseWeights:
    """The base model's weights. There are no entries unless the weights are on this machine."""

    def __init__(self, check: Check, entries: Mapping[str, StoredTensor] | None = None) -> None:
        self._check = check
        self.folder: Path | None = None
        if check.base:
            self.folder = local_folder(check.base.id, check.base.revision)
        if entries is None:
            entries = read_entries(self.folder) if self.folder else {}
        self.entries = entries
        self.embedding = input_embedding(self.entries)
        owners = {key.rpartition(".")[0] for key in self.entries}
        self._owners = {check.layers.served_name(owner): owner for owner in owners}

    def owner(self, module: str) -> str | None:
        """Return the name that a module of the trained model has in the base model's files."""
        names = [*other_names(module), module.partition(".")[2]]  # some checkpoints lack the first level
        for name in names:
            owner = self._owners.get(self._check.layers.served_name(name))
            if owner:
                return owner
        return None

    def key(self, name: str) -> str | None:
        """Return the name that a tensor has in the base model's files. A head tied to the embedding may have none."""
        module, _, leaf = keys.without_prefix(name).rpartition(".")
        owner = self.owner(module.removesuffix(".base_layer"))
        key = f"{owner}.{leaf}"
        return key if key in self.entries else None

    def is_tied_head(self, name: str) -> bool:
        tied = self._check.base is not None and self._check.base.tied_embeddings
        return tied and name.endswith(("lm_head.weight", "lm_head.base_layer.weight"))

    def find(self, name: str) -> StoredTensor | None:
        key = self.embedding if self.is_tied_head(name) else self.key(name)
        return self.entries.get(key or "")


def drop_copies(adapter: EditableAdapter, base_weights: BaseWeights) -> None:
    """Remove full weights that equal the base model's, and then the config entries that list them."""
    copies = set()
    for key, array in adapter.tensors.items():
        if ".lora_" in key or keys.is_head(key):
            continue
        entry = base_weights.find(key)
        if entry and array.equals(LazyArray.in_file(entry)):
            copies.add(key)
    if copies:
        adapter.tensors = {key: array for key, array in adapter.tensors.items() if key not in copies}
        adapter.record(
            RepairKind.DROP_COPIES, f"Removed copies of base weights: {some(sorted(map(keys.short, copies)))}."
        )

    if not base_weights.entries:
        return
    settings = dict(_unused_settings(adapter, base_weights, copies))
    if settings:
        adapter.fields |= settings
        adapter.record(
            RepairKind.DROP_SETTINGS, f"Removed the entries of {' and '.join(settings)} that have no trained tensor."
        )


def _unused_settings(
    adapter: EditableAdapter, base_weights: BaseWeights, dropped: set[str]
) -> Iterator[tuple[str, object]]:
    """Yield each config field that lists something without a trained tensor, and the value that it should have."""

    def occurs(part: str, names: Iterable[str]) -> bool:
        return any(part in f".{name}." for name in names)

    def is_unused(part: str) -> bool:
        """Whether no tensor is left for this part of the model, and none has been lost."""
        if occurs(part, adapter.tensors):
            return False
        if occurs(part, dropped):
            return True
        is_in_base = occurs(part, base_weights.entries) or "lm_head" in part
        return not is_in_base

    config = adapter.check.config
    if config.modules_to_save:
        modules = [name for name in config.modules_to_save if not is_unused(f"{name}.")]
        has_lost_its_head = not modules and config.task_type not in (None, "CAUSAL_LM")
        if modules != config.modules_to_save and not has_lost_its_head:
            yield "modules_to_save", modules or None
    if config.bias != "none" and is_unused(".bias."):
        yield "bias", "none"


def drop_zero_pairs(adapter: EditableAdapter) -> None:
    """Remove modules with a zero update, on layers that vLLM would reject, ignore or need a flag for."""
    check = adapter.check
    zero_pairs = [placed.pair for placed in check.layers.placements if placed.zero and _is_hard_to_serve(placed)]
    if not zero_pairs or len(zero_pairs) >= len(check.adapter.pairs):
        return

    dropped = {key for pair in zero_pairs for key in pair.keys}
    adapter.tensors = {key: array for key, array in adapter.tensors.items() if key not in dropped}
    updates.update_target_modules(adapter)
    modules = [pair.module for pair in zero_pairs]
    adapter.record(
        RepairKind.DROP_ZERO, f"Removed {count(len(modules), 'module')} with a zero update ({some(modules, 1)})."
    )


def _is_hard_to_serve(placed: Placement) -> bool:
    if placed.support:
        return placed.support in ("tower", "rejected", "ignored")
    return keys.is_tower(placed.pair.module)
