"""Giving tensors the names under which vLLM finds their layers."""

import re
from collections.abc import Iterator

from servable_lora.artifacts import keys
from servable_lora.errors import RefusalError
from servable_lora.repair import updates
from servable_lora.repair.editable import EditableAdapter
from servable_lora.rules import CheckInput, Target
from servable_lora.rules.placement import Placement
from servable_lora.text import count

_NAMED = re.compile(
    r"\.(lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector|modules_to_save|trainable_tokens_delta)"
    r"\.(?!(?:weight|bias)$)([^.]+)"
)
# Where a language model's layers lie in the classes that transformers has for it, the usual first.
_PREFIXES = ("model.", "model.language_model.", "model.text_model.", "language_model.model.", "language_model.", "")
_LANGUAGE_LAYER = re.compile(r"(?:(?:model|language_model|text_model)\.)*(layers\.\d+\..+|embed_tokens|lm_head|norm)")
# Renamed in transformers 5, and not in checkpoints or in vLLM.
_FORMER_NAMES = {".mlp.experts": ".block_sparse_moe.experts", ".mlp.gate": ".block_sparse_moe.gate"}
_FORMER_NAMES |= {"vision_tower.encoder": "vision_tower.vision_model.encoder"}
_FORMER_NAMES |= {".attn": ".self_attn"}  # as Tinker names it in GPT-OSS


def adapter_name(key: str) -> str | None:
    """The adapter's name, if it is still in this key of a state dict."""
    match = _NAMED.search(key)
    return match and match[2]


def saved_name(key: str) -> str:
    """What PEFT's `save_pretrained` calls an entry of a state dict."""
    key = _NAMED.sub(r".\1", keys.without_wrappers(key)).replace(".modules_to_save.", ".")
    key = re.sub(r"^(base_model\.model\.)*", keys.PREFIX, key)
    return key.replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")


def clean(adapter: EditableAdapter) -> None:
    if len(adapters := sorted(filter(None, set(map(adapter_name, adapter.tensors))))) > 1:
        raise RefusalError(
            f"The file holds several adapters ({', '.join(adapters)}).", "Save one with save_pretrained()."
        )
    # Beside a module that was trained whole, some versions of PEFT save its frozen original.
    base_weights = [key for key in adapter.tensors if ".original_module." in key]
    if changed := {key: saved_name(key) for key in adapter.tensors if saved_name(key) != key}:
        old, new = next(iter(changed.items()))
        adapter.rename(changed)
        if isinstance(targets := adapter.check.config.target_modules, list):
            adapter.fields |= {"target_modules": list(map(keys.without_wrappers, targets))}
        adapter.record("clean-names", f"Renamed {count(len(changed), 'tensor')}, for example {old} to {new}.")
    if spare := [
        key for key in map(saved_name, base_weights) if key.replace(".original_module.", ".") in adapter.tensors
    ]:
        adapter.tensors = {key: array for key, array in adapter.tensors.items() if key not in spare}
        adapter.record(
            "drop-unused", f"Removed {count(len(spare), 'original_module tensor')}, which the model did not use."
        )


def other_names(module: str) -> Iterator[str]:
    """The same layer in a model's other classes, text-only or multimodal, and in other versions of transformers."""
    module = "lm_head" if module.rpartition(".")[2] == "unembed_tokens" else module  # Tinker's name
    layer = _LANGUAGE_LAYER.fullmatch(module)
    prefixes = _PREFIXES[::-1] if module.endswith("lm_head") else _PREFIXES
    for name in [module, *(home + layer[1] for home in prefixes)] if layer else [module]:
        yield name
        yield from (
            re.sub(rf"{re.escape(new)}(?=\.|$)", old, name) for new, old in _FORMER_NAMES.items() if new in name
        )


def moves(check: CheckInput[Target]) -> dict[str, str]:
    """For each module that vLLM would not reach, the name under which it would."""

    def reaches(placed: Placement) -> bool:
        return placed.in_base and (check.layers.layout is None or placed.support not in (None, "ignored"))

    found = {}
    for placed in (each for each in check.layers.placements if not reaches(each)):
        others = (check.layers.place(placed.pair._replace(module=name)) for name in other_names(placed.pair.module))
        if better := next(filter(reaches, others), None):
            found[placed.pair.module] = better.pair.module
    return found


def relocate(adapter: EditableAdapter) -> None:
    check = adapter.check
    if not (found := moves(check)):
        return
    config = check.config
    if any(
        (config.rank(old), config.scale(old)) != (config.rank(new), config.scale(new)) for old, new in found.items()
    ):
        updates.pack(adapter, {})  # the patterns would no longer match
        check = adapter.check
    pairs = (pair for pair in check.adapter.pairs if pair.module in found)
    adapter.rename(
        {old: new for p in pairs for old, new in zip(p.keys, keys.lora_keys(found[p.module], p.embedding), strict=True)}
    )
    updates.update_target_modules(adapter)
    old, new = next(iter(found.items()))
    adapter.record(
        "move-modules", f"Renamed {count(len(found), 'module')} to match the base model: {old} is now {new}."
    )
