"""A whole model with the adapter in its weights, written one tensor at a time."""

import functools
import json
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from servable_lora.model import keys
from servable_lora.model.config import changes_base
from servable_lora.model.entries import FLOAT_BYTES, Entry
from servable_lora.model.weights import Digest
from servable_lora.repair import arrays, experts, inits, model_files, names, updates
from servable_lora.repair.arrays import Array, Planned, precise
from servable_lora.repair.convert import is_sound
from servable_lora.repair.draft import Draft, RefusalError
from servable_lora.repair.originals import Originals
from servable_lora.repair.updates import Update
from servable_lora.rules.features import MERGEABLE

_WITH_PEFT = "Try PEFT's merge_and_unload()."
_BLOCK_VALUES = 1 << 20


@dataclass
class _Change:
    """What becomes of one tensor, in this order."""

    start: Entry | Array
    rows: tuple[list[int], Array] | None = None
    update: Update | None = None
    transposed: bool = False
    """Whether it is stored with its inputs first."""
    magnitude: Array | None = None
    offset: Array | None = None

    @property
    def is_none(self) -> bool:
        return isinstance(self.start, Entry) and all(x is None for x in (self.rows, self.update, self.offset))

    def apply(self, dtype: np.dtype[np.generic]) -> Array:
        result = arrays.read(self.start) if isinstance(self.start, Entry) else self.start.astype(dtype)
        if self.rows:
            result[self.rows[0]] = self.rows[1]
        if self.offset is not None:
            result[:] = precise(result) + self.offset
        if update := self.update:
            stacked = result if result.ndim == 3 else result[None]
            for weight, a, b in zip(
                stacked.transpose(0, 2, 1) if self.transposed else stacked, update.a, update.b, strict=True
            ):
                self._add(weight, precise(a), precise(b) * update.scale)
        return result

    def _add(self, weight: Array, a: Array, b: Array) -> None:
        step = max(1, _BLOCK_VALUES // weight.shape[1])
        for rows in (np.s_[first : first + step] for first in range(0, len(weight), step)):
            block = precise(weight[rows]) + b[rows] @ a
            if self.magnitude is not None:  # DoRA sets the length of each output's row
                block *= precise(self.magnitude[rows, None]) / np.linalg.norm(block, axis=1, keepdims=True)
            weight[rows] = block
            if not np.isfinite(precise(weight[rows])).all():
                raise RefusalError("The merged weights overflow the base's type.", "Use a base in bfloat16.")


def merge(draft: Draft, source: Path, initial: dict[str, Array] | None, out: Path) -> dict[str, Digest]:
    """Write the model into `out`, and give its weights files' digests."""
    originals = Originals(draft.source)
    names.clean(draft)
    _check(draft, originals)
    assert originals.folder is not None
    inits.convert(draft, originals, initial)
    if not draft.config.variants:
        names.relocate(draft)
    changes, untied = _plan(draft, originals)
    rows = _vocabulary(draft, originals, changes)

    shards: dict[Path, dict[str, Planned]] = defaultdict(dict)
    for key, change in changes.items():
        entry = originals.entries.get(key) or originals.entries[originals.embedding or ""]
        dtype = arrays.dtype_of(entry)
        shards[entry.path][key] = Planned(dtype, change.start.shape, functools.partial(change.apply, dtype))
    files = {
        "model.safetensors" if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors": tensors
        for number, tensors in enumerate(shards.values(), start=1)
    }
    digests = {name: arrays.write(out / name, tensors) for name, tensors in files.items()}
    if len(files) > 1:
        places = {key: name for name, tensors in files.items() for key in tensors}
        index = {"metadata": {"total_size": sum(each.size for each in digests.values())}, "weight_map": places}
        (out / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    model_files.write(draft.source, source, originals.folder, out, vocab_size=rows, untied=untied)
    changed = sum(not change.is_none for change in changes.values())
    draft.did("merge", f"Merged the adapter into {changed} of the base's {len(changes)} tensors.")
    return digests


def _check(draft: Draft, originals: Originals) -> None:
    case, config = draft.case(), draft.config
    if not (case.base and originals.entries):
        raise RefusalError("Merging needs the base's weights on this machine.", "Download them, or give --base.")
    if case.base.quantization:
        raise RefusalError("The base is quantized.", "Give the unquantized model as --base, and quantize the result.")
    lost = draft.faults() & {"zero-update", "duplicate-module"} or (case.training and case.training.unsaved_parameters)
    if lost or not is_sound(draft):
        raise RefusalError("The files do not hold the model that was trained.", "Mend what else is reported first.")
    others = sorted(set(config.variants) - set(MERGEABLE)) or (["loftq"] if case.init == "loftq" else [])
    if others or (config.variants and changes_base(case.init)):
        raise RefusalError(f"There is no exact merge here for {', '.join(others) or case.init}.", _WITH_PEFT)
    if config.task_type not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
        raise RefusalError(f"A model for {config.task_type} has another class than the base.", _WITH_PEFT)
    for module in config.modules_to_save or ():
        exists = module == "lm_head" or any(f"{module}." in key for key in originals.entries)
        if exists and not any(f"{module}." in key for key in draft.tensors):
            raise RefusalError(f"The trained {module} was not saved.", "Rebuild it from a checkpoint, with --shards.")
    scales_embedding = "Gemma" in (case.base.architecture or "") and any(pair.embedding for pair in case.pairs)
    if scales_embedding and not draft.fields.get("peft_version"):  # which came with the change, in 0.18
        raise RefusalError("Older PEFT scaled LoRA on this model's embedding in another way.", _WITH_PEFT)


def _plan(draft: Draft, originals: Originals) -> tuple[dict[str, _Change], bool]:
    """A change for every tensor of the merged model, and whether its head is no longer its embedding."""
    changes = {key: _Change(entry) for key, entry in originals.entries.items()}
    case, tensors = draft.case(), dict(draft.tensors)
    tied = case.base is not None and case.base.tied_embeddings and originals.embedding is not None
    head = originals.key("lm_head.weight") or re.sub(
        r"(model\.)?(language_model\.|text_model\.)?\w+\.weight$", "lm_head.weight", originals.embedding or ""
    )
    if tied:
        changes[head] = _Change(changes[originals.embedding or ""].start)

    def target(name: str) -> _Change:
        key = head if originals.is_tied_head(name) else originals.key(name)
        if key is None or (key in originals.entries and originals.entries[key].dtype not in FLOAT_BYTES):
            raise RefusalError(f"The base has no weight for {keys.short(name)}.", "Give the base that was trained on.")
        return changes[key]

    for key in [key for key in tensors if ".lora_" not in key and ".token_adapter." not in key]:
        change, array = target(key), tensors.pop(key)
        if array.shape[1:] != change.start.shape[1:] or (array.shape != change.start.shape and not _is_vocabulary(key)):
            raise RefusalError(
                f"{keys.short(key)} does not have the base's shape.", "Give the base that was trained on."
            )
        change.start = array
    if (
        tied
        and changes[head].start.shape != (embedding := changes[originals.embedding or ""]).start.shape
        and changes[head].is_none
    ):
        changes[head].start = embedding.start  # resized while tied
    for key in [key for key in tensors if key.endswith(".token_adapter.trainable_tokens_delta")]:
        module, ids = key.partition(".token_adapter.")[0], draft.fields["trainable_token_indices"]
        ids = next(ids[name] for name in ids if module.endswith(name)) if isinstance(ids, dict) else ids
        change = target(f"{module}.weight")
        change.start = tensors.pop(f"{module}.token_adapter.base_layer.weight", change.start)
        change.rows = (ids, tensors.pop(key))
        if tied and changes[head].is_none:  # PEFT keeps such a head tied
            changes[head] = _Change(change.start, change.rows)

    for module, update in _in_the_base_s_layout(draft, originals).items():
        change = target(".".join(keys.fused_experts(module) or (module, "weight")))
        change.update, change.magnitude = update, tensors.pop(f"{keys.PREFIX}{module}.lora_magnitude_vector", None)
        change.transposed = update.embedding or _is_transposed(draft, originals, module)
        shape = (update.b.shape[1], update.a.shape[2])
        if change.start.shape[-2:] != (shape[::-1] if change.transposed else shape):
            raise RefusalError(f"{module} does not have the base's shape.", "Give the base that was trained on.")
        if ("use_dora" in case.config.variants) != (change.magnitude is not None):
            raise RefusalError(f"The config and the tensors disagree on DoRA in {module}.", "Use the run's own config.")
        if (bias := tensors.pop(f"{keys.PREFIX}{module}.lora_B.bias", None)) is not None:
            target(f"{module}.bias").offset = precise(bias) * update.scale
    if left := [key for key in tensors if not keys.split_factor(key)]:
        raise RefusalError(f"There is no exact merge here for {keys.short(left[0])}.", _WITH_PEFT)

    untied = tied and not _stay_equal(changes[originals.embedding or ""], changes[head])
    if tied and not untied and head not in originals.entries:
        del changes[head]
    return changes, untied


def _is_vocabulary(key: str) -> bool:
    return any(name in key for name in ("lm_head.", "embed_tokens.", "embed_out.", "embed_in.", "embeddings.", "wte."))


def _stay_equal(embedding: _Change, head: _Change) -> bool:
    if embedding.update or head.update:
        return False
    if embedding.is_none and head.is_none:
        return True
    dtype = np.dtype(np.float32)
    return arrays.same(precise(embedding.apply(dtype)), precise(head.apply(dtype)))


def _in_the_base_s_layout(draft: Draft, originals: Originals) -> dict[str, Update]:
    case, found = draft.case(), updates.unpack(draft)
    if not any(placed.experts for placed in case.placements):
        return found
    if "shape-mismatch" in draft.faults() and not experts.is_swapped(case):
        raise RefusalError("The experts do not have the base's shapes.", "Give the base that was trained on.")
    parts = {expert[2] for key in originals.entries if (expert := keys.split_expert(key.rpartition(".")[0]))}
    return experts.relaid(case, found, None if not parts else ("w1", "w2", "w3") if "w1" in parts else experts.PARTS)


def _is_transposed(draft: Draft, originals: Originals, module: str) -> bool:
    if (fused := keys.fused_experts(module)) is None:
        return bool(draft.fields.get("fan_in_fan_out")) and not module.endswith("lm_head")
    gate_up, down = (
        originals.entries[originals.key(f"{fused[0]}.{part}") or ""] for part in ("gate_up_proj", "down_proj")
    )
    return gate_up.shape[1] != 2 * down.shape[2] or gate_up.shape[2] != down.shape[1]


def _vocabulary(draft: Draft, originals: Originals, changes: dict[str, _Change]) -> int | None:
    """The merged model's number of tokens, if it is not the base's."""
    case = draft.case()
    assert case.base is not None
    before = {key: entry.shape for key, entry in originals.entries.items() if _is_vocabulary(key)}
    rows = {
        change.start.shape[0]
        for key, change in changes.items()
        if _is_vocabulary(key) and before.get(key, (case.base.vocab_size,))[0] == case.base.vocab_size
    }
    record = case.training or case.adapter.tokenizer
    tokens = (record and record.token_count) or 0
    trained = (case.training and case.training.vocab_size) or max(rows, default=0)
    if len(rows) > 1 or (rows and (rows != {trained} or tokens > max(trained, case.base.token_count or 0))):
        raise RefusalError(
            "The vocabulary was changed, and the new rows of the embedding or of the head were not saved.",
            "They cannot be recomputed. Train with modules_to_save=['embed_tokens', 'lm_head'].",
        )
    return trained if rows and trained != case.base.vocab_size else None
