"""Work out what each tensor of the base model becomes when the adapter is merged into it."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from servable_lora.artifacts import keys
from servable_lora.artifacts.lora_config import MERGEABLE_VARIANTS, changes_base
from servable_lora.errors import RefusalError
from servable_lora.formats.stored import FLOAT_BYTES, StoredTensor, read_start
from servable_lora.repair import arrays, experts, inits, names, other_tools, tokens, updates
from servable_lora.repair.arrays import Array, LazyArray, as_float
from servable_lora.repair.base_weights import USE_TRAINED_BASE, BaseWeights, wrong_shape
from servable_lora.repair.convert import has_whole_weights, refuse_lost_modules
from servable_lora.repair.editable import EditableAdapter
from servable_lora.repair.updates import Update
from servable_lora.rules import (
    Check,
    base_rules,
    module_rules,
    run_rules,
    tensor_rules,
    variant_rules,
)

_WITH_PEFT = "Try PEFT's merge_and_unload()."
LOSSES = (
    tensor_rules.zero_update,
    tensor_rules.unsaved_weights,
    module_rules.duplicate_module,
    base_rules.changed_base,
    base_rules.other_active_adapter,
    base_rules.changed_scale,
    run_rules.other_forward_pass,
    variant_rules.unknown_initialization,
)
"""If one of these rules fires, the files do not hold the model that was trained."""
_BLOCK_VALUES = 1 << 20
_SAMPLED_MODULES = 32
_SAMPLED_VALUES = 1 << 15


@dataclass
class Change:
    """The changes to one tensor of the model, in the order in which they are made."""

    start: StoredTensor | LazyArray
    """The base model's tensor, or the trained one that replaces it."""
    rows: tuple[list[int], Array] | None = None
    update: Update | None = None
    transposed: bool = False
    """Whether the tensor is stored with its inputs first."""
    magnitude: Array | None = None
    offset: Array | None = None

    @property
    def is_none(self) -> bool:
        """Whether the base model's tensor stays as it is."""
        if not isinstance(self.start, StoredTensor):
            return False
        return self.rows is None and self.update is None and self.offset is None

    @property
    def is_plain_update(self) -> bool:
        """Whether it only adds one `b @ a` to a matrix of the base model."""
        if self.update is None or not isinstance(self.start, StoredTensor) or len(self.start.shape) != 2:
            return False
        return self.rows is None and self.magnitude is None and self.offset is None

    def starting_from(self, start: LazyArray) -> "Change":
        return dataclasses.replace(self, start=start)

    def update_to_rows(self, first: int, end: int) -> Array:
        """Return what the update adds to these rows. With experts, it is the first one's."""
        assert self.update is not None
        a = as_float(self.update.a[0])
        b = self.update.b[0]
        if self.transposed:
            return (a[:, first:end].T * self.update.scale) @ as_float(b).T
        return (as_float(b[first:end]) * self.update.scale) @ a

    def apply(self, dtype: np.dtype[np.generic]) -> Array:
        if isinstance(self.start, StoredTensor):
            result = arrays.read(self.start).astype(dtype, copy=False)
        else:
            result = self.start.load().astype(dtype, copy=True)

        if self.rows:
            ids, values = self.rows
            result[ids] = values
        if self.offset is not None:
            result[:] = as_float(result) + self.offset
        if self.update:
            weights = result if result.ndim == 3 else result[None]
            if self.transposed:
                weights = weights.transpose(0, 2, 1)
            for weight, a, b in zip(weights, self.update.a, self.update.b, strict=True):
                self._add(weight, as_float(a), as_float(b) * self.update.scale)
        return result

    def sample(self, original: StoredTensor) -> tuple[Array, Array] | None:
        """Return the tensor's first rows as they are in the base model, and with the update before any rounding."""
        start = self.start if isinstance(self.start, StoredTensor) else self.start.stored
        width = original.shape[-1]
        height = original.shape[-2] if len(original.shape) > 1 else 1
        rows = min(_SAMPLED_VALUES // width + 1, height)

        before = read_start(original, rows * width)
        if start is None:
            return None
        after = read_start(start, rows * width)
        if before is None or after is None or len(before) != len(after):
            return None

        after = after.astype(np.float64)
        if self.update:
            after += self.update_to_rows(0, rows).ravel()
        return before.astype(np.float64), after

    def _add(self, weight: Array, a: Array, b: Array) -> None:
        step = max(1, _BLOCK_VALUES // weight.shape[1])
        for first in range(0, len(weight), step):
            rows = np.s_[first : first + step]
            block = as_float(weight[rows]) + b[rows] @ a
            if self.magnitude is not None:  # DoRA sets the length of each output's row
                block *= as_float(self.magnitude[rows, None]) / np.linalg.norm(block, axis=1, keepdims=True)
            weight[rows] = block
            if not np.isfinite(as_float(weight[rows])).all():
                raise RefusalError(
                    "The merged weights overflow the base model's dtype.", "Use a base model in bfloat16."
                )


class MergePlan:
    """Creating one raises `RefusalError` if no exact merge is possible."""

    def __init__(self, adapter: EditableAdapter, base: BaseWeights, initial: Mapping[str, LazyArray] | None) -> None:
        names.clean(adapter)
        other_tools.split_experts(adapter)
        _check(adapter, base)
        refuse_lost_modules(adapter)
        inits.convert(adapter, base, initial)
        if not adapter.check.config.variants:
            names.relocate(adapter)

        modules = [placed.pair.module for placed in adapter.check.layers.placements if not placed.experts]
        step = len(modules) // _SAMPLED_MODULES + 1
        self.base = base
        self.sample = modules[::step]
        """The modules whose values even a dry run loads."""
        self.changes, self.tied_head = _plan(adapter, base, self.sample)
        self.vocab_size = _vocabulary(adapter, base, self.changes)


def _check(adapter: EditableAdapter, base_weights: BaseWeights) -> None:
    """Raise `RefusalError` if the merge would not give the model that was trained."""
    check = adapter.check
    config = check.config
    if not (check.base and base_weights.entries):
        raise RefusalError("Merging needs the base model's weights on this machine.", "Download them, or pass --base.")
    if check.base.quantization and changes_base(check.facts.init):
        raise RefusalError(
            "The base model is quantized.", "Pass the unquantized one with --base, and quantize the result."
        )
    if base_rules.other_base_weights.fires(check) or base_rules.other_base_config.fires(check):
        raise RefusalError("This is not the base model that was trained on.", USE_TRAINED_BASE)
    if any(rule.fires(check) for rule in LOSSES) or not has_whole_weights(adapter):
        raise RefusalError("The files do not hold the model that was trained.", "Solve the other errors first.")

    _check_method_and_task(check)

    for module in config.modules_to_save or ():
        is_in_base = module == "lm_head" or any(f"{module}." in key for key in base_weights.entries)
        if is_in_base and not any(f"{module}." in key for key in adapter.tensors):
            raise RefusalError(f"The trained {module} was not saved.", "Rebuild it from a checkpoint, with --shards.")

    scales_embedding = "Gemma" in (check.base.architecture or "")
    is_from_older_peft = not adapter.fields.get("peft_version")  # this field came with the change, in 0.18
    if scales_embedding and is_from_older_peft and any(pair.embedding for pair in check.adapter.pairs):
        raise RefusalError("Older PEFT scaled LoRA on this model's embedding in another way.", _WITH_PEFT)


def _check_method_and_task(check: Check) -> None:
    config = check.config
    unsupported = sorted({*config.variants, *config.unknown_fields} - set(MERGEABLE_VARIANTS))
    if check.facts.init == "loftq":
        unsupported.append("loftq")
    if unsupported or (config.variants and changes_base(check.facts.init)):
        raise RefusalError(
            f"There is no exact merge here for {', '.join(unsupported) or check.facts.init}.", _WITH_PEFT
        )

    if config.task_type not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
        raise RefusalError(f"A model for {config.task_type} has another class than the base model.", _WITH_PEFT)
    if check.task.kind in ("classify", "embed"):
        raise RefusalError("Only a model that generates text can be merged here.", _WITH_PEFT)


def _plan(
    adapter: EditableAdapter, base_weights: BaseWeights, sample: list[str]
) -> tuple[dict[str, Change], str | None]:
    """Return a change for every tensor of the merged model, and the name of lm_head if the base model ties it."""
    planner = _Planner(adapter, base_weights)
    planner.add_full_weights()
    planner.add_trained_tokens()
    planner.add_updates(sample)

    for key in planner.remaining:
        if not keys.split_lora_key(key):
            raise RefusalError(f"There is no exact merge here for {keys.short(key)}.", _WITH_PEFT)
    tied_head = planner.head if planner.is_tied else None
    return planner.changes, tied_head


class _Planner:
    """Turns the adapter's tensors into changes to the base model's, one kind of tensor at a time."""

    def __init__(self, adapter: EditableAdapter, base_weights: BaseWeights) -> None:
        self._adapter = adapter
        self._base = base_weights
        self._embedding = base_weights.embedding or ""
        self.changes = {key: Change(entry) for key, entry in base_weights.entries.items()}
        self.remaining = dict(adapter.tensors)
        """The tensors that no step has taken yet. lora_A and lora_B always stay here."""

        base = adapter.check.base
        self.is_tied = base is not None and base.tied_embeddings and base_weights.embedding is not None
        self.head = base_weights.key("lm_head.weight") or _head_beside(self._embedding)
        if self.is_tied:
            self.changes[self.head] = Change(self.changes[self._embedding].start)

    def add_full_weights(self) -> None:
        for key in list(self.remaining):
            if ".lora_" in key or ".token_adapter." in key:
                continue
            change = self._change_for(key)
            array = self.remaining.pop(key)
            if _is_vocabulary(key):  # it may have another number of rows
                fits = array.shape[1:] == change.start.shape[1:]
            else:
                fits = array.shape == change.start.shape
            if not fits:
                raise wrong_shape(keys.short(key))
            change.start = array

        if self.is_tied:
            head = self.changes[self.head]
            embedding = self.changes[self._embedding]
            if head.is_none and head.start.shape != embedding.start.shape:  # resized while tied
                head.start = embedding.start

    def add_trained_tokens(self) -> None:
        for key in list(self.remaining):
            if not key.endswith(tokens.ROWS):
                continue
            module = key.removesuffix(tokens.ROWS)
            ids = tokens.trained_ids(self._adapter, key)
            change = self._change_for(f"{module}.weight")
            change.start = self.remaining.pop(f"{module}.token_adapter.base_layer.weight", change.start)
            change.rows = (ids, self.remaining.pop(key).load())
            if self.is_tied and self.changes[self.head].is_none:  # PEFT keeps such a head tied
                self.changes[self.head] = Change(change.start, change.rows)

    def add_updates(self, sample: list[str]) -> None:
        uses_dora = "use_dora" in self._adapter.check.config.variants
        for module, update in _in_base_layout(self._adapter, self._base, sample).items():
            owner, parameter = keys.fused_experts(module) or (module, "weight")
            change = self._change_for(f"{owner}.{parameter}")
            magnitude = self.remaining.pop(f"{keys.PREFIX}{module}.lora_magnitude_vector", None)
            change.update = update
            change.magnitude = magnitude.load() if magnitude else None
            change.transposed = update.embedding or _is_transposed(self._adapter, self._base, module)

            shape = (update.b.shape[1], update.a.shape[2])
            if change.transposed:
                shape = shape[::-1]
            if change.start.shape[-2:] != shape:
                raise wrong_shape(module)
            has_magnitude = change.magnitude is not None
            if uses_dora != has_magnitude:
                raise RefusalError(
                    f"The config and the tensors disagree on DoRA in {module}.", "Use the run's own config."
                )

            bias = self.remaining.pop(f"{keys.PREFIX}{module}.lora_B.bias", None)
            if bias is not None:
                offset = as_float(bias.load()) * update.scale
                self._change_for(f"{module}.bias").offset = offset

    def _change_for(self, name: str) -> Change:
        key = self.head if self._base.is_tied_head(name) else self._base.key(name)
        entry = self._base.entries.get(key or "")
        is_not_float = entry is not None and entry.dtype not in FLOAT_BYTES
        if key is None or is_not_float:
            raise RefusalError(f"The base model has no weight for {keys.short(name)}.", USE_TRAINED_BASE)
        return self.changes[key]


def _head_beside(embedding: str) -> str:
    """Return the name that lm_head's weight would have in a checkpoint whose embedding has this name."""
    return re.sub(r"(model\.)?(language_model\.|text_model\.)?\w+\.weight$", "lm_head.weight", embedding)


def _is_vocabulary(key: str) -> bool:
    return any(name in key for name in ("lm_head.", "embed_tokens.", "embed_out.", "embed_in.", "embeddings.", "wte."))


def _in_base_layout(adapter: EditableAdapter, base_weights: BaseWeights, sample: list[str]) -> dict[str, Update]:
    """Return the adapter's updates, with those to experts in the layout of the base model's files."""
    check = adapter.check
    plain_pairs = [placed.pair for placed in check.layers.placements if not placed.experts]
    plain_updates = updates.unpack(adapter, plain_pairs, sample)
    if len(plain_updates) == len(check.layers.placements):
        return plain_updates
    if experts.has_wrong_shapes(check):
        raise RefusalError("The experts do not have the base model's shapes.", USE_TRAINED_BASE)
    return plain_updates | experts.with_layout(adapter, _expert_parts(base_weights))


def _expert_parts(base_weights: BaseWeights) -> tuple[str, ...] | None:
    """Return the names of an expert's projections in the base model's files, or None if the experts are fused."""
    parts = set()
    for key in base_weights.entries:
        expert = keys.split_expert(key.rpartition(".")[0])
        if expert:
            parts.add(expert[2])

    if not parts:
        return None
    if "w1" in parts:
        return ("w1", "w2", "w3")
    return experts.PARTS


def _is_transposed(adapter: EditableAdapter, base_weights: BaseWeights, module: str) -> bool:
    fused = keys.fused_experts(module)
    if fused is None:
        return bool(adapter.fields.get("fan_in_fan_out")) and not module.endswith("lm_head")

    layer, _ = fused
    gate_up = base_weights.entries[base_weights.key(f"{layer}.gate_up_proj") or ""]
    down = base_weights.entries[base_weights.key(f"{layer}.down_proj") or ""]
    return gate_up.shape[1] != 2 * down.shape[2] or gate_up.shape[2] != down.shape[1]


def _vocabulary(adapter: EditableAdapter, base_weights: BaseWeights, changes: dict[str, Change]) -> int | None:
    """Return the merged model's number of tokens, or None if it is the same as the base model's."""
    check = adapter.check
    assert check.base is not None
    row_counts = set()
    for key, change in changes.items():
        if not _is_vocabulary(key):
            continue
        entry = base_weights.entries.get(key)
        if entry is None or entry.shape[0] == check.base.vocab_size:
            row_counts.add(change.start.shape[0])
    if not row_counts:
        return None

    record = check.facts.training or check.adapter.tokenizer
    token_count = 0
    if record and record.token_count:
        token_count = record.token_count
    trained_size = max(row_counts)
    if check.facts.training and check.facts.training.vocab_size:
        trained_size = check.facts.training.vocab_size
    has_too_many_tokens = token_count > max(trained_size, check.base.token_count or 0)
    if row_counts != {trained_size} or has_too_many_tokens:
        raise RefusalError(
            "The vocabulary was changed, and the new rows of the embedding or of the head were not saved.",
            "They cannot be recomputed. Train with modules_to_save=['embed_tokens', 'lm_head'].",
        )
    if trained_size == check.base.vocab_size:
        return None
    return trained_size
