"""A full model with the adapter in its weights, written one tensor at a time."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from servable_lora.artifacts import keys
from servable_lora.artifacts.evidence import MOSTLY_KEPT, Repair
from servable_lora.artifacts.lora_config import MERGEABLE_VARIANTS, changes_base
from servable_lora.errors import RefusalError
from servable_lora.formats.scanning import Digest
from servable_lora.formats.stored import FLOAT_BYTES, StoredTensor, read_start
from servable_lora.repair import arrays, experts, inits, model_files, names, other_tools, rounding, tokens, updates
from servable_lora.repair.arrays import Array, LazyArray, as_float
from servable_lora.repair.base_weights import USE_TRAINED_BASE, BaseWeights, wrong_shape
from servable_lora.repair.convert import has_whole_weights, refuse_lost_modules
from servable_lora.repair.editable import EditableAdapter
from servable_lora.repair.updates import Update
from servable_lora.rules import base_rules, module_rules, prompt_rules, tensor_rules, variant_rules

_WITH_PEFT = "Try PEFT's merge_and_unload()."
_PROMPT_FAULTS = (
    *(prompt_rules.untrained_stop_token, prompt_rules.broken_chat_template, prompt_rules.no_chat_template),
    *(prompt_rules.other_tool_prompt, prompt_rules.partial_chat_template),
)
"""A merged model would have these too, and its manifest would no longer show them."""
_BLOCK_VALUES = 1 << 20
_SAMPLED_MODULES, _SAMPLED_VALUES = 32, 1 << 15


@dataclass
class _Change:
    """What becomes of one tensor, in this order."""

    start: StoredTensor | LazyArray
    rows: tuple[list[int], Array] | None = None
    update: Update | None = None
    transposed: bool = False
    """Whether it is stored with its inputs first."""
    magnitude: Array | None = None
    offset: Array | None = None

    @property
    def is_none(self) -> bool:
        return isinstance(self.start, StoredTensor) and all(x is None for x in (self.rows, self.update, self.offset))

    def apply(self, dtype: np.dtype[np.generic]) -> Array:
        is_stored = isinstance(self.start, StoredTensor)
        loaded = arrays.read(self.start) if isinstance(self.start, StoredTensor) else self.start.load()
        result = loaded.astype(dtype, copy=not is_stored)
        if self.rows:
            result[self.rows[0]] = self.rows[1]
        if self.offset is not None:
            result[:] = as_float(result) + self.offset
        if update := self.update:
            stacked = result if result.ndim == 3 else result[None]
            for weight, a, b in zip(
                stacked.transpose(0, 2, 1) if self.transposed else stacked, update.a, update.b, strict=True
            ):
                self._add(weight, as_float(a), as_float(b) * update.scale)
        return result

    def sample(self, original: StoredTensor) -> tuple[Array, Array] | None:
        """Its first rows in the base model, and with the update before any rounding."""
        start, width = self.start if isinstance(self.start, StoredTensor) else self.start.stored, original.shape[-1]
        rows = min(_SAMPLED_VALUES // width + 1, *(original.shape[-2:-1] or (1,)))
        before, after = read_start(original, rows * width), read_start(start, rows * width) if start else None
        if before is None or after is None or len(before) != len(after):
            return None
        after = after.astype(np.float64)
        if update := self.update:
            a, b = as_float(update.a[0]), as_float(update.b[0])
            after += update.scale * ((b @ a[:, :rows]).T if self.transposed else b[:rows] @ a).ravel()
        return before.astype(np.float64), after

    def _add(self, weight: Array, a: Array, b: Array) -> None:
        step = max(1, _BLOCK_VALUES // weight.shape[1])
        for rows in (np.s_[first : first + step] for first in range(0, len(weight), step)):
            block = as_float(weight[rows]) + b[rows] @ a
            if self.magnitude is not None:  # DoRA sets the length of each output's row
                block *= as_float(self.magnitude[rows, None]) / np.linalg.norm(block, axis=1, keepdims=True)
            weight[rows] = block
            if not np.isfinite(as_float(weight[rows])).all():
                raise RefusalError(
                    "The merged weights overflow the base model's dtype.", "Use a base model in bfloat16."
                )


class Merge:
    """Creating one plans the merge, and raises `RefusalError` if there is no exact one."""

    def __init__(self, adapter: EditableAdapter, initial: Mapping[str, LazyArray] | None, dtype: str | None) -> None:
        self._adapter, self._base, self.dtype = adapter, BaseWeights(adapter.source), dtype
        names.clean(adapter)
        other_tools.split_experts(adapter)
        _check(adapter, self._base)
        refuse_lost_modules(adapter)
        inits.convert(adapter, self._base, initial)
        if not adapter.check.config.variants:
            names.relocate(adapter)
        placements = [each for each in adapter.check.layers.placements if not each.experts]
        sample = [each.pair.module for each in placements[:: len(placements) // _SAMPLED_MODULES + 1]]
        self._changes, self._tied_head = _plan(adapter, self._base, sample)
        self._rows = _vocabulary(adapter, self._base, self._changes)
        self._kept, self._kept_in = self._measure({self._base.key(f"{module}.weight") for module in sample})
        self._too_coarse: str | None = None
        """The base model's type, if it would have lost too much."""
        if dtype is None and self._kept.get(self._kept_in, 1) < MOSTLY_KEPT:
            self._too_coarse, self._kept_in, self.dtype = self._kept_in, "float32", "float32"

    def _measure(self, sampled: set[str | None]) -> tuple[dict[str, float], str]:
        """The share of the update that survives in each type, and the type that will be written."""
        entries = self._base.entries
        changed = [key for key, change in self._changes.items() if key in entries and not change.is_none]
        chosen = [key for key in changed if key in sampled or not self._changes[key].update] if sampled else changed
        samples = (self._changes[key].sample(entries[key]) for key in chosen[:: len(chosen) // 64 + 1])
        own = max((arrays.dtype_of(entries[key]).name for key in changed), default="", key=lambda name: "16" in name)
        return rounding.kept_shares(filter(None, samples)), self.dtype or own

    def write(self, out: Path) -> dict[str, Digest]:
        """Write the model into `out`, and give the digests of its weights files."""
        base, changes, head = self._base, self._changes, self._tied_head
        untied = head is not None and not _stay_equal(changes[base.embedding or ""], changes[head])
        if head and not untied and head not in base.entries:
            del changes[head]
        shards: dict[Path, dict[str, LazyArray]] = defaultdict(dict)
        for key, change in changes.items():
            entry = base.entries.get(key) or base.entries[base.embedding or ""]
            is_converted = self.dtype and entry.dtype in FLOAT_BYTES
            dtype = rounding.DTYPES[self.dtype or ""] if is_converted else arrays.dtype_of(entry)
            shards[entry.path][key] = LazyArray(dtype, change.start.shape, functools.partial(change.apply, dtype))
        files = {
            "model.safetensors" if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors": tensors
            for number, tensors in enumerate(shards.values(), start=1)
        }
        digests = {name: arrays.write_and_hash(out / name, tensors) for name, tensors in files.items()}
        if len(files) > 1:
            places = {key: name for name, tensors in files.items() for key in tensors}
            index = {"metadata": {"total_size": sum(each.size for each in digests.values())}, "weight_map": places}
            (out / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        assert base.folder is not None
        model_files.write(
            self._adapter.source, base.folder, out, vocab_size=self._rows, untied=untied, dtype=self.dtype
        )
        changed = sum(not change.is_none for change in changes.values())
        detail = f"Merged the adapter into {changed} of the base model's {len(changes)} tensors."
        if self._kept_in in self._kept:
            detail += f" {self._kept[self._kept_in]:.1%} of the update survives rounding to {self._kept_in}."
        if self._too_coarse:
            detail += f" The base model's {self._too_coarse} would have kept only {self._kept[self._too_coarse]:.1%}."
        self._adapter.repairs.append(Repair("merge", detail, self._kept))
        return digests


def _check(adapter: EditableAdapter, base_weights: BaseWeights) -> None:
    check, config = adapter.check, adapter.check.config
    if not (check.base and base_weights.entries):
        raise RefusalError("Merging needs the base model's weights on this machine.", "Download them, or pass --base.")
    if check.base.quantization:
        raise RefusalError(
            "The base model is quantized.", "Pass the unquantized one with --base, and quantize the result."
        )
    if any(rule.fires(check) for rule in (base_rules.other_base_weights, base_rules.other_base_config)):
        raise RefusalError("This is not the base model that was trained on.", USE_TRAINED_BASE)
    losses = [tensor_rules.zero_update, tensor_rules.unsaved_weights, module_rules.duplicate_module]
    losses += [base_rules.changed_base, base_rules.other_active_adapter]
    losses += [base_rules.reordered_pattern, base_rules.changed_scale, variant_rules.unknown_initialization]
    if any(rule.fires(check) for rule in losses) or not has_whole_weights(adapter):
        raise RefusalError("The files do not hold the model that was trained.", "Solve the other errors first.")
    if prompt_faults := [problem for rule in _PROMPT_FAULTS for problem in rule.function(check)]:
        raise RefusalError(prompt_faults[0].message, prompt_faults[0].remedy.text)
    others = sorted({*config.variants, *config.unknown_fields} - set(MERGEABLE_VARIANTS))
    others += ["loftq"] * (check.init == "loftq")
    if others or (config.variants and changes_base(check.init)):
        raise RefusalError(f"There is no exact merge here for {', '.join(others) or check.init}.", _WITH_PEFT)
    if config.task_type not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
        raise RefusalError(f"A model for {config.task_type} has another class than the base model.", _WITH_PEFT)
    if check.task.kind in ("classify", "embed"):
        raise RefusalError("Only a model that generates text can be merged here.", _WITH_PEFT)
    for module in config.modules_to_save or ():
        exists = module == "lm_head" or any(f"{module}." in key for key in base_weights.entries)
        if exists and not any(f"{module}." in key for key in adapter.tensors):
            raise RefusalError(f"The trained {module} was not saved.", "Rebuild it from a checkpoint, with --shards.")
    scales_embedding = "Gemma" in (check.base.architecture or "") and any(
        pair.embedding for pair in check.adapter.pairs
    )
    if scales_embedding and not adapter.fields.get("peft_version"):  # which came with the change, in 0.18
        raise RefusalError("Older PEFT scaled LoRA on this model's embedding in another way.", _WITH_PEFT)


def _plan(
    adapter: EditableAdapter, base_weights: BaseWeights, sample: list[str]
) -> tuple[dict[str, _Change], str | None]:
    """A change for every tensor of the merged model, and the name of lm_head if the base model ties it."""
    changes = {key: _Change(entry) for key, entry in base_weights.entries.items()}
    check, tensors = adapter.check, dict(adapter.tensors)
    tied = check.base is not None and check.base.tied_embeddings and base_weights.embedding is not None
    head = base_weights.key("lm_head.weight") or re.sub(
        r"(model\.)?(language_model\.|text_model\.)?\w+\.weight$", "lm_head.weight", base_weights.embedding or ""
    )
    if tied:
        changes[head] = _Change(changes[base_weights.embedding or ""].start)

    def target(name: str) -> _Change:
        key = head if base_weights.is_tied_head(name) else base_weights.key(name)
        if key is None or (key in base_weights.entries and base_weights.entries[key].dtype not in FLOAT_BYTES):
            raise RefusalError(f"The base model has no weight for {keys.short(name)}.", USE_TRAINED_BASE)
        return changes[key]

    for key in [key for key in tensors if ".lora_" not in key and ".token_adapter." not in key]:
        change, array = target(key), tensors.pop(key)
        if array.shape[1:] != change.start.shape[1:] or (array.shape != change.start.shape and not _is_vocabulary(key)):
            raise wrong_shape(keys.short(key))
        change.start = array
    if (
        tied
        and changes[head].start.shape != (embedding := changes[base_weights.embedding or ""]).start.shape
        and changes[head].is_none
    ):
        changes[head].start = embedding.start  # resized while tied
    for key in [key for key in tensors if key.endswith(tokens.ROWS)]:
        module, ids = key.removesuffix(tokens.ROWS), tokens.trained_ids(adapter, key)
        change = target(f"{module}.weight")
        change.start = tensors.pop(f"{module}.token_adapter.base_layer.weight", change.start)
        change.rows = (ids, tensors.pop(key).load())
        if tied and changes[head].is_none:  # PEFT keeps such a head tied
            changes[head] = _Change(change.start, change.rows)

    for module, update in _in_base_layout(adapter, base_weights, sample).items():
        change = target(".".join(keys.fused_experts(module) or (module, "weight")))
        magnitude = tensors.pop(f"{keys.PREFIX}{module}.lora_magnitude_vector", None)
        change.update, change.magnitude = update, magnitude.load() if magnitude else None
        change.transposed = update.embedding or _is_transposed(adapter, base_weights, module)
        shape = (update.b.shape[1], update.a.shape[2])
        if change.start.shape[-2:] != (shape[::-1] if change.transposed else shape):
            raise wrong_shape(module)
        if ("use_dora" in check.config.variants) != (change.magnitude is not None):
            raise RefusalError(f"The config and the tensors disagree on DoRA in {module}.", "Use the run's own config.")
        if (bias := tensors.pop(f"{keys.PREFIX}{module}.lora_B.bias", None)) is not None:
            target(f"{module}.bias").offset = as_float(bias.load()) * update.scale
    if left := [key for key in tensors if not keys.split_lora_key(key)]:
        raise RefusalError(f"There is no exact merge here for {keys.short(left[0])}.", _WITH_PEFT)
    return changes, head if tied else None


def _is_vocabulary(key: str) -> bool:
    return any(name in key for name in ("lm_head.", "embed_tokens.", "embed_out.", "embed_in.", "embeddings.", "wte."))


def _stay_equal(embedding: _Change, head: _Change) -> bool:
    if embedding.update or head.update:
        return False
    if embedding.is_none and head.is_none:
        return True
    dtype = np.dtype(np.float32)
    return arrays.same(as_float(embedding.apply(dtype)), as_float(head.apply(dtype)))


def _in_base_layout(adapter: EditableAdapter, base_weights: BaseWeights, sample: list[str]) -> dict[str, Update]:
    check = adapter.check
    found = updates.unpack(adapter, (placed.pair for placed in check.layers.placements if not placed.experts), sample)
    if len(found) == len(check.layers.placements):
        return found
    if experts.has_wrong_shapes(check):
        raise RefusalError("The experts do not have the base model's shapes.", USE_TRAINED_BASE)
    parts = {expert[2] for key in base_weights.entries if (expert := keys.split_expert(key.rpartition(".")[0]))}
    layout = None if not parts else ("w1", "w2", "w3") if "w1" in parts else experts.PARTS
    return found | experts.with_layout(adapter, layout)


def _is_transposed(adapter: EditableAdapter, base_weights: BaseWeights, module: str) -> bool:
    if (fused := keys.fused_experts(module)) is None:
        return bool(adapter.fields.get("fan_in_fan_out")) and not module.endswith("lm_head")
    gate_up, down = (
        base_weights.entries[base_weights.key(f"{fused[0]}.{part}") or ""] for part in ("gate_up_proj", "down_proj")
    )
    return gate_up.shape[1] != 2 * down.shape[2] or gate_up.shape[2] != down.shape[1]


def _vocabulary(adapter: EditableAdapter, base_weights: BaseWeights, changes: dict[str, _Change]) -> int | None:
    """The merged model's number of tokens, if it is not the base model's."""
    check = adapter.check
    assert check.base is not None
    before = {key: entry.shape for key, entry in base_weights.entries.items() if _is_vocabulary(key)}
    rows = {
        change.start.shape[0]
        for key, change in changes.items()
        if _is_vocabulary(key) and before.get(key, (check.base.vocab_size,))[0] == check.base.vocab_size
    }
    record = check.training or check.adapter.tokenizer
    tokens = (record and record.token_count) or 0
    trained = (check.training and check.training.vocab_size) or max(rows, default=0)
    if len(rows) > 1 or (rows and (rows != {trained} or tokens > max(trained, check.base.token_count or 0))):
        raise RefusalError(
            "The vocabulary was changed, and the new rows of the embedding or of the head were not saved.",
            "They cannot be recomputed. Train with modules_to_save=['embed_tokens', 'lm_head'].",
        )
    return trained if rows and trained != check.base.vocab_size else None
