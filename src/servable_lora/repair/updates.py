"""Treat an adapter as the weight updates that it makes, however its config describes their ranks and scales."""

from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from servable_lora.artifacts import keys
from servable_lora.artifacts.adapter import LoraPair
from servable_lora.repair.arrays import Array, LazyArray, as_float
from servable_lora.repair.editable import EditableAdapter


class Update(NamedTuple):
    """The update `scale * b @ a`, for each expert. A layer without experts counts as one expert."""

    a: Array
    """Its shape is (experts, rank, inputs)."""
    b: Array
    """Its shape is (experts, outputs, rank)."""
    scale: float
    embedding: bool = False

    @property
    def rank(self) -> int:
        return int(self.a.shape[1])

    def scaled_b(self, scale: float) -> Array:
        """Return the B that makes the same update at another scale."""
        if scale == self.scale:
            return self.b
        return as_float(self.b) * (self.scale / scale)


class _Module(NamedTuple):
    """A module's LoRA weights, in the form in which they are saved.

    With fused experts, each expert has a block of lora_A's rows, and every nth column of lora_B.
    """

    a: LazyArray
    b: LazyArray
    rank: int
    scale: float
    embedding: bool

    def resized(self, rank: int, scale: float) -> tuple[LazyArray, LazyArray]:
        """Return A and B for the same update, at a rank that is at least as high and at another scale."""
        a = self.a
        b = self.b
        experts = a.shape[0] // self.rank
        factor = self.scale / scale
        if rank == self.rank and factor == 1:
            return a, b

        def load_a() -> Array:
            by_expert = a.load().reshape(experts, self.rank, -1)
            return _padded(by_expert, axis=1, size=rank).reshape(experts * rank, -1)

        def load_b() -> Array:
            values = b.load()
            if factor != 1:
                values = as_float(values) * factor
            return _padded(values, axis=1, size=experts * rank)

        b_dtype = b.dtype
        if factor != 1:
            b_dtype = as_float(np.empty(0, b.dtype)).dtype
        resized_a = LazyArray(a.dtype, (experts * rank, a.shape[1]), load_a, a.summary.max_abs)
        b_max_abs = (b.summary.max_abs or 0) * abs(factor)
        resized_b = LazyArray(b_dtype, (b.shape[0], experts * rank), load_b, b_max_abs)
        return resized_a, resized_b


def unpack(adapter: EditableAdapter, pairs: Iterable[LoraPair], sample: Container[str] = ()) -> dict[str, Update]:
    """Load the updates of these modules.

    A dry run loads only the modules in `sample`. Each other tensor is filled with its largest magnitude.
    """
    config = adapter.check.config
    updates = {}
    for pair in pairs:
        key_a, key_b = pair.keys
        if adapter.dry_run and pair.module not in sample:
            a = _placeholder(adapter.tensors[key_a])
            b = _placeholder(adapter.tensors[key_b])
        else:
            a = adapter.tensors[key_a].load()
            b = adapter.tensors[key_b].load()

        rank = config.rank(pair.module)
        a = a.reshape(-1, rank, a.shape[1])
        b = b.reshape(len(b), rank, -1).transpose(2, 0, 1)
        updates[pair.module] = Update(a, b, config.scale(pair.module), pair.embedding)
    return updates


def _placeholder(tensor: LazyArray) -> Array:
    return np.broadcast_to(np.float32(tensor.summary.max_abs), tensor.shape)


def pack(adapter: EditableAdapter, updates: Mapping[str, Update], replaced: Container[str] = ()) -> None:
    """Put `updates` in place of the `replaced` modules, and give all modules one rank and one scale."""
    config = adapter.check.config
    tensors = adapter.tensors
    modules = {}
    for pair in adapter.check.adapter.pairs:
        if pair.module in replaced:
            continue
        key_a, key_b = pair.keys
        modules[pair.module] = _Module(
            tensors[key_a], tensors[key_b], config.rank(pair.module), config.scale(pair.module), pair.embedding
        )
    for name, update in updates.items():
        a = update.a.reshape(-1, update.a.shape[2])
        b = update.b.transpose(1, 2, 0).reshape(update.b.shape[1], -1)
        modules[name] = _Module(LazyArray.of(a), LazyArray.of(b), update.rank, update.scale, update.embedding)

    rank = max(module.rank for module in modules.values())
    scale = config.scale() or 1.0
    adapter.tensors = {key: array for key, array in tensors.items() if not keys.split_lora_key(key)}
    for name, module in modules.items():
        key_a, key_b = keys.lora_keys(name, module.embedding)
        resized_a, resized_b = module.resized(rank, scale)
        adapter.tensors |= {key_a: resized_a, key_b: resized_b}

    alpha = scale * rank
    adapter.fields |= {
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "use_rslora": False,
        "rank_pattern": {},
        "alpha_pattern": {},
    }
    update_target_modules(adapter)


def update_target_modules(adapter: EditableAdapter) -> None:
    """Make the config name only the modules that the tensors are for, so that PEFT loads the result too."""
    modules = set()
    for key in adapter.tensors:
        parts = keys.split_lora_key(key)
        if parts:
            modules.add(keys.without_prefix(parts[0]))

    config = adapter.check.config
    target_modules = set()
    target_parameters = []
    for module in modules:
        fused = keys.fused_experts(config.full_name(module, modules))
        single_expert = keys.split_expert(module)
        if fused:
            target_parameters.append(".".join(fused))
        elif single_expert:
            _, _, projection = single_expert
            target_modules.add(projection)
        else:
            target_modules.add(module)

    filters = adapter.fields.keys() & {"layers_to_transform", "layers_pattern", "exclude_modules"}
    adapter.fields |= {
        "target_modules": sorted(target_modules),
        "target_parameters": sorted(target_parameters) or None,
        **dict.fromkeys(filters),
    }


def _padded(array: Array, axis: int, size: int) -> Array:
    """Return the array with zeros added at the end of `axis`, up to this size."""
    padding_shape = list(array.shape)
    padding_shape[axis] = size - array.shape[axis]
    if not padding_shape[axis]:
        return array
    return np.concatenate([array, np.zeros(padding_shape, array.dtype)], axis)
