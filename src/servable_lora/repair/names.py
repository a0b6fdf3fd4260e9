"""Give tensors the names under which vLLM finds their layers."""

import re
from collections.abc import Iterable, Iterator

import msgspec

from servable_lora.artifacts import keys
from servable_lora.artifacts.evidence import RepairKind
from servable_lora.errors import RefusalError
from servable_lora.repair import updates
from servable_lora.repair.editable import EditableAdapter
from servable_lora.rules import Check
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
_FORMER_NAMES = {
    ".mlp.experts": ".block_sparse_moe.experts",
    ".mlp.gate": ".block_sparse_moe.gate",
    "vision_tower.encoder": "vision_tower.vision_model.encoder",
    ".attn": ".self_attn",  # as Tinker names it in GPT-OSS
}


def adapter_name(key: str) -> str | None:
    """Return the adapter's name, if it is still in this key of a state dict."""
    match = _NAMED.search(key)
    return match[2] if match else None


def saved_name(key: str) -> str:
    """Return the name under which PEFT's `save_pretrained` saves an entry of a state dict."""
    key = keys.without_wrappers(key)
    key = _NAMED.sub(r".\1", key)
    key = key.replace(".modules_to_save.", ".")
    key = re.sub(r"^(base_model\.model\.)*", keys.PREFIX, key)
    return key.replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")


def adapter_names(tensor_names: Iterable[str]) -> set[str]:
    """Return the names of all adapters that are still in these keys of a state dict."""
    return {name for name in map(adapter_name, tensor_names) if name}


def clean(adapter: EditableAdapter) -> None:
    adapters = sorted(adapter_names(adapter.tensors))
    if len(adapters) > 1:
        raise RefusalError(
            f"The file holds several adapters ({', '.join(adapters)}).", "Save one with save_pretrained()."
        )

    # Beside a module that was trained whole, some versions of PEFT save its frozen original.
    originals = [saved_name(key) for key in adapter.tensors if ".original_module." in key]

    new_names = {key: saved_name(key) for key in adapter.tensors if saved_name(key) != key}
    if new_names:
        adapter.rename(new_names)
        targets = adapter.check.config.target_modules
        if isinstance(targets, list):
            adapter.fields |= {"target_modules": [keys.without_wrappers(target) for target in targets]}
        old, new = next(iter(new_names.items()))
        adapter.record(
            RepairKind.CLEAN_NAMES, f"Renamed {count(len(new_names), 'tensor')}, for example {old} to {new}."
        )

    unused = [key for key in originals if key.replace(".original_module.", ".") in adapter.tensors]
    if unused:
        adapter.tensors = {key: array for key, array in adapter.tensors.items() if key not in unused}
        adapter.record(
            RepairKind.DROP_UNUSED,
            f"Removed {count(len(unused), 'original_module tensor')}, which the model did not use.",
        )


def other_names(module: str) -> Iterator[str]:
    """Yield the names that this layer may have.

    They cover the model's other classes, text-only or multimodal, and other versions of transformers.
    """
    if module.rpartition(".")[2] == "unembed_tokens":  # Tinker's name
        module = "lm_head"

    candidates = [module]
    layer = _LANGUAGE_LAYER.fullmatch(module)
    if layer:
        prefixes = _PREFIXES[::-1] if module.endswith("lm_head") else _PREFIXES
        candidates += [prefix + layer[1] for prefix in prefixes]

    for name in candidates:
        yield name
        for new, old in _FORMER_NAMES.items():
            if new in name:
                yield re.sub(rf"{re.escape(new)}(?=\.|$)", old, name)


def moves(check: Check) -> dict[str, str]:
    """Return, for each module that vLLM would not reach, the name under which it would."""

    def reaches(placed: Placement) -> bool:
        if not placed.in_base:
            return False
        return check.layers.layout is None or placed.support not in (None, "ignored")

    new_names = {}
    for placed in check.layers.placements:
        if reaches(placed):
            continue
        for name in other_names(placed.pair.module):
            renamed_pair = msgspec.structs.replace(placed.pair, module=name)
            if reaches(check.layers.place(renamed_pair)):
                new_names[placed.pair.module] = name
                break
    return new_names


def relocate(adapter: EditableAdapter) -> None:
    check = adapter.check
    new_modules = moves(check)
    if not new_modules:
        return

    def rank_and_scale(module: str) -> tuple[int, float]:
        return check.config.rank(module), check.config.scale(module)

    if any(rank_and_scale(old) != rank_and_scale(new) for old, new in new_modules.items()):
        updates.pack(adapter, {})  # the patterns would no longer match

    new_names: dict[str, str] = {}
    for pair in adapter.check.adapter.pairs:
        if pair.module in new_modules:
            new_keys = keys.lora_keys(new_modules[pair.module], pair.embedding)
            new_names.update(zip(pair.keys, new_keys, strict=True))
    adapter.rename(new_names)
    updates.update_target_modules(adapter)

    old, new = next(iter(new_modules.items()))
    adapter.record(
        RepairKind.MOVE_MODULES,
        f"Renamed {count(len(new_modules), 'module')} to match the base model: {old} is now {new}.",
    )
