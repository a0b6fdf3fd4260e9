"""Giving tensors the names under which vLLM finds their layers."""

import re
from collections.abc import Iterator

from servable_lora.model import keys
from servable_lora.repair import updates
from servable_lora.repair.draft import Draft, RefusalError
from servable_lora.rules import Case
from servable_lora.rules.case import Placement
from servable_lora.text import count

_NAMED = re.compile(
    r"\.(lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector|modules_to_save|trainable_tokens_delta)"
    r"\.(?!(?:weight|bias)$)([^.]+)"
)
# Where a language model's layers lie in the classes that transformers has for it, the usual first.
_HOMES = ("model.", "model.language_model.", "model.text_model.", "language_model.model.", "language_model.", "")
_LANGUAGE_LAYER = re.compile(r"(?:(?:model|language_model|text_model)\.)*(layers\.\d+\..+|embed_tokens|lm_head|norm)")
# Renamed in transformers 5, and not in checkpoints or in vLLM.
_FORMER_NAMES = {".mlp.experts": ".block_sparse_moe.experts", ".mlp.gate": ".block_sparse_moe.gate"}
_FORMER_NAMES |= {"vision_tower.encoder": "vision_tower.vision_model.encoder"}


def adapter_name(key: str) -> str | None:
    """The adapter's name, if it is still in this key of a state dict."""
    match = _NAMED.search(key)
    return match and match[2]


def saved_name(key: str) -> str:
    """What PEFT's `save_pretrained` calls an entry of a state dict."""
    key = _NAMED.sub(r".\1", keys.without_wrappers(key)).replace(".modules_to_save.", ".")
    key = re.sub(r"^(base_model\.model\.)*", keys.PREFIX, key)
    return key.replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")


def clean(draft: Draft) -> None:
    if len(adapters := sorted(filter(None, set(map(adapter_name, draft.tensors))))) > 1:
        raise RefusalError(
            f"The file holds several adapters ({', '.join(adapters)}).", "Save one with save_pretrained()."
        )
    # Beside a module that was trained whole, some versions of PEFT save its frozen original.
    originals = [key for key in draft.tensors if ".original_module." in key]
    if changed := {key: saved_name(key) for key in draft.tensors if saved_name(key) != key}:
        old, new = next(iter(changed.items()))
        draft.rename(changed)
        if any(keys.without_wrappers(name) != name for name in draft.config.target_modules or ()):
            updates.retarget(draft)
        draft.did("clean-names", f"Renamed {count(len(changed), 'tensor')}, as {old} to {new}.")
    if spare := [key for key in map(saved_name, originals) if key.replace(".original_module.", ".") in draft.tensors]:
        draft.tensors = {key: array for key, array in draft.tensors.items() if key not in spare}
        draft.did("drop-unused", f"Dropped {count(len(spare), 'frozen original')} that the trained model did not use.")


def other_names(module: str) -> Iterator[str]:
    """The same layer in a model's other classes, text-only or multimodal, and in other versions of transformers."""
    layer = _LANGUAGE_LAYER.fullmatch(module)
    homes = _HOMES[::-1] if module.endswith("lm_head") else _HOMES
    for name in [module, *(home + layer[1] for home in homes)] if layer else [module]:
        yield name
        yield from (
            re.sub(rf"{re.escape(new)}(?=\.|$)", old, name) for new, old in _FORMER_NAMES.items() if new in name
        )


def moves(case: Case) -> dict[str, str]:
    """For each module that vLLM would not reach, the name under which it would."""

    def reaches(placed: Placement) -> bool:
        return placed.in_base and (case.layout is None or placed.fate not in (None, "ignored"))

    found = {}
    for placed in (each for each in case.placements if not reaches(each)):
        others = (case.place(placed.pair._replace(module=name)) for name in other_names(placed.pair.module))
        if better := next(filter(reaches, others), None):
            found[placed.pair.module] = better.pair.module
    return found


def relocate(draft: Draft) -> None:
    case = draft.case()
    if not (found := moves(case)):
        return
    config = case.config
    if any(
        (config.rank(old), config.scale(old)) != (config.rank(new), config.scale(new)) for old, new in found.items()
    ):
        updates.pack(draft, updates.unpack(draft))  # the patterns would no longer match
        case = draft.case()
    pairs = (pair for pair in case.adapter.pairs if pair.module in found)
    draft.rename(
        {
            old: new
            for p in pairs
            for old, new in zip(p.keys, keys.factor_keys(found[p.module], p.embedding), strict=True)
        }
    )
    updates.retarget(draft)
    old, new = next(iter(found.items()))
    draft.did("move-modules", f"Moved {count(len(found), 'module')} to the base's names, as {old} to {new}.")
