"""An adapter as the weight updates that it makes, however its config describes their ranks and scales."""

from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from servable_lora.artifacts import keys
from servable_lora.artifacts.adapter import LoraPair
from servable_lora.repair.arrays import Array, LazyArray, as_float
from servable_lora.repair.editable import EditableAdapter


class Update(NamedTuple):
    """`scale * b @ a`, for each expert. A layer without experts counts as one."""

    a: Array
    """Experts, rank, inputs."""
    b: Array
    """Experts, outputs, rank."""
    scale: float
    embedding: bool = False

    @property
    def rank(self) -> int:
        return int(self.a.shape[1])

    def scaled_b(self, scale: float) -> Array:
        """The B that makes the same update at another scale."""
        return self.b if scale == self.scale else as_float(self.b) * (self.scale / scale)


class _Module(NamedTuple):
    """As it is saved. With fused experts, each has a block of lora_A's rows, and every nth column of lora_B."""

    a: LazyArray
    b: LazyArray
    rank: int
    scale: float
    embedding: bool

    def resized(self, rank: int, scale: float) -> tuple[LazyArray, LazyArray]:
        """The same update at a rank that is at least as high, and at another scale."""
        a, b, experts, factor = self.a, self.b, self.a.shape[0] // self.rank, self.scale / scale
        if (rank, factor) == (self.rank, 1):
            return a, b

        def load_a() -> Array:
            return _padded(a.load().reshape(experts, self.rank, -1), 1, rank).reshape(experts * rank, -1)

        def load_b() -> Array:
            return _padded(b.load() if factor == 1 else as_float(b.load()) * factor, 1, experts * rank)

        dtype = b.dtype if factor == 1 else as_float(np.empty(0, b.dtype)).dtype
        return (
            LazyArray(a.dtype, (experts * rank, a.shape[1]), load_a, a.summary.max_abs),
            LazyArray(dtype, (b.shape[0], experts * rank), load_b, (b.summary.max_abs or 0) * abs(factor)),
        )


def unpack(adapter: EditableAdapter, pairs: Iterable[LoraPair], sample: Container[str] = ()) -> dict[str, Update]:
    """Load these modules. In a dry run, each tensor outside the `sample` is its largest magnitude, repeated."""
    config, updates = adapter.check.config, {}
    for pair in pairs:
        loads = not adapter.dry_run or pair.module in sample
        a, b = (
            lazy.load() if loads else np.broadcast_to(np.float32(lazy.summary.max_abs), lazy.shape)
            for lazy in (adapter.tensors[key] for key in pair.keys)
        )
        rank = config.rank(pair.module)
        a, b = a.reshape(-1, rank, a.shape[1]), b.reshape(len(b), rank, -1).transpose(2, 0, 1)
        updates[pair.module] = Update(a, b, config.scale(pair.module), pair.embedding)
    return updates


def pack(adapter: EditableAdapter, updates: Mapping[str, Update], replaced: Container[str] = ()) -> None:
    """Put `updates` in place of the `replaced` modules, and give all modules one rank and one scale."""
    config, tensors = adapter.check.config, adapter.tensors
    modules = {
        p.module: _Module(
            tensors[p.keys[0]], tensors[p.keys[1]], config.rank(p.module), config.scale(p.module), p.embedding
        )
        for p in adapter.check.adapter.pairs
        if p.module not in replaced
    }
    for name, new in updates.items():
        a, b = new.a.reshape(-1, new.a.shape[2]), new.b.transpose(1, 2, 0).reshape(new.b.shape[1], -1)
        modules[name] = _Module(LazyArray.of(a), LazyArray.of(b), new.rank, new.scale, new.embedding)
    rank, scale = max(module.rank for module in modules.values()), config.scale() or 1.0
    adapter.tensors = {key: array for key, array in tensors.items() if not keys.split_lora_key(key)}
    for name, module in modules.items():
        adapter.tensors |= zip(keys.lora_keys(name, module.embedding), module.resized(rank, scale), strict=True)
    alpha = scale * rank
    plain = {"use_rslora": False, "rank_pattern": {}, "alpha_pattern": {}}
    adapter.fields |= {"r": rank, "lora_alpha": int(alpha) if alpha.is_integer() else alpha, **plain}
    update_target_modules(adapter)


def update_target_modules(adapter: EditableAdapter) -> None:
    """Make the config name just the modules that the tensors are for, so that PEFT loads the result too."""
    modules = {keys.without_prefix(parts[0]) for key in adapter.tensors if (parts := keys.split_lora_key(key))}
    config = adapter.check.config
    fused = {module: halves for module in modules if (halves := keys.fused_experts(config.full_name(module, modules)))}
    plain = {expert[2] if (expert := keys.split_expert(module)) else module for module in modules - fused.keys()}
    adapter.fields |= {
        "target_modules": sorted(plain),
        "target_parameters": sorted(map(".".join, fused.values())) or None,
        **dict.fromkeys(adapter.fields.keys() & {"layers_to_transform", "layers_pattern", "exclude_modules"}),
    }


def _padded(array: Array, axis: int, size: int) -> Array:
    shape = [size - length if number == axis else length for number, length in enumerate(array.shape)]
    return np.concatenate([array, np.zeros(shape, array.dtype)], axis) if shape[axis] else array
