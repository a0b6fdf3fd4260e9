"""The base's own tensors, and dropping what an adapter holds needlessly."""

from collections.abc import Iterator
from pathlib import Path

from servable_lora.model import keys
from servable_lora.model.base import input_embedding, read_entries
from servable_lora.model.entries import Entry
from servable_lora.model.sources import local_folder
from servable_lora.repair import arrays, updates
from servable_lora.repair.draft import Draft
from servable_lora.repair.names import other_names
from servable_lora.rules import Case
from servable_lora.text import count, some


class Originals:
    """The base's weights. Empty unless they are on this machine."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self.folder: Path | None = local_folder(case.base.id, case.base.revision) if case.base else None
        self.entries = read_entries(self.folder) if self.folder else {}
        self.embedding = input_embedding(self.entries)
        self._owners = {case.served_name(owner): owner for owner in {key.rpartition(".")[0] for key in self.entries}}

    def owner(self, module: str) -> str | None:
        """What the base's files call a module of the trained model."""
        names = [*other_names(module), module.partition(".")[2]]  # some checkpoints lack the first level
        return next(filter(None, (self._owners.get(self._case.served_name(name)) for name in names)), None)

    def key(self, name: str) -> str | None:
        """The same for a tensor. A head that is tied to the embedding may have none."""
        module, _, leaf = keys.without_prefix(name).rpartition(".")
        key = f"{self.owner(module.removesuffix('.base_layer'))}.{leaf}"
        return key if key in self.entries else None

    def is_tied_head(self, name: str) -> bool:
        tied = self._case.base is not None and self._case.base.tied_embeddings
        return tied and name.endswith(("lm_head.weight", "lm_head.base_layer.weight"))

    def find(self, name: str) -> Entry | None:
        return self.entries.get((self.embedding if self.is_tied_head(name) else self.key(name)) or "")


def drop_copies(draft: Draft, originals: Originals) -> None:
    """Whole weights that equal the base's, and then the settings that announced them."""
    whole = [key for key in draft.tensors if ".lora_" not in key]
    copies = {k for k in whole if (entry := originals.find(k)) and arrays.same(draft.tensors[k], arrays.read(entry))}
    if copies:
        draft.tensors = {key: array for key, array in draft.tensors.items() if key not in copies}
        draft.did("drop-copies", f"Dropped what equals the base's weights: {some(sorted(map(keys.short, copies)))}.")
    if originals.entries and (settings := dict(_idle_settings(draft, originals, copies))):
        draft.fields |= settings
        draft.did("drop-settings", f"Took out of {' and '.join(settings)} what no trained tensor stands behind.")


def _idle_settings(draft: Draft, originals: Originals, dropped: set[str]) -> Iterator[tuple[str, object]]:
    def is_idle(part: str) -> bool:
        """No tensor is left for it, and none has been lost."""
        held, was_held, exists = (
            any(part in f".{key}." for key in names) for names in (draft.tensors, dropped, originals.entries)
        )
        return not held and (was_held or not (exists or "lm_head" in part))

    config = draft.config
    modules = [name for name in config.modules_to_save or () if not is_idle(f"{name}.")]
    if config.modules_to_save and modules != config.modules_to_save and config.task_type in (None, "CAUSAL_LM"):
        yield "modules_to_save", modules or None
    if config.bias != "none" and is_idle(".bias."):
        yield "bias", "none"


def drop_idle_pairs(draft: Draft) -> None:
    """Pairs with a zero update, on layers that vLLM would reject, ignore or need a flag for."""
    case = draft.case()
    idle = [
        placed.pair
        for placed in case.placements
        if placed.zero
        and (placed.fate in ("tower", "rejected", "ignored") or (not placed.fate and keys.is_tower(placed.pair.module)))
    ]
    if idle and len(idle) < len(case.adapter.pairs):
        for key in (key for pair in idle for key in pair.keys):
            del draft.tensors[key]
        updates.retarget(draft)
        draft.did(
            "drop-zero",
            f"Dropped {count(len(idle), 'module')} with a zero update ({some([p.module for p in idle], 1)}).",
        )
