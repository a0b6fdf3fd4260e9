"""An adapter as the updates that it makes, apart from how its config spells their ranks and scales."""

from typing import NamedTuple

import numpy as np

from servable_lora.model import keys
from servable_lora.repair.arrays import Array, precise
from servable_lora.repair.draft import Draft


class Update(NamedTuple):
    """`scale * b @ a`, for each expert. A layer that is no mixture has one."""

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
        return self.b if scale == self.scale else precise(self.b) * (self.scale / scale)


def unpack(draft: Draft) -> dict[str, Update]:
    """By module. In a fused pair, each expert has a block of A's rows, and every so-manyth column of B."""
    case, updates = draft.case(), {}
    for pair in case.adapter.pairs:
        a, b = (draft.tensors[key] for key in pair.keys)
        rank = case.config.rank(pair.module)
        a, b = a.reshape(-1, rank, a.shape[1]), b.reshape(len(b), rank, -1).transpose(2, 0, 1)
        updates[pair.module] = Update(a, b, case.config.scale(pair.module), pair.embedding)
    return updates


def pack(draft: Draft, updates: dict[str, Update]) -> None:
    """Make these the draft's pairs, with one rank and one scale. Smaller ranks are padded with zeros."""
    rank, scale = max(update.rank for update in updates.values()), draft.config.scale() or 1.0
    draft.tensors = {key: array for key, array in draft.tensors.items() if not keys.split_factor(key)}
    for module, update in updates.items():
        a, b = _padded(update.a, 1, rank), _padded(update.scaled_b(scale), 2, rank)
        a_key, b_key = keys.factor_keys(module, update.embedding)
        draft.tensors |= {a_key: a.reshape(-1, a.shape[2]), b_key: b.transpose(1, 2, 0).reshape(b.shape[1], -1)}
    alpha = scale * rank
    plain = {"use_rslora": False, "rank_pattern": {}, "alpha_pattern": {}}
    draft.fields |= {"r": rank, "lora_alpha": int(alpha) if alpha.is_integer() else alpha, **plain}
    retarget(draft)


def retarget(draft: Draft) -> None:
    """Make the config name just the modules that the tensors are for, so that PEFT loads the result too."""
    modules = {keys.without_prefix(parts[0]) for key in draft.tensors if (parts := keys.split_factor(key))}
    fused = {module: halves for module in modules if (halves := keys.fused_experts(module))}
    plain = {expert[2] if (expert := keys.split_expert(module)) else module for module in modules - fused.keys()}
    draft.fields |= {
        "target_modules": sorted(plain),
        "target_parameters": sorted(map(".".join, fused.values())) or None,
        **dict.fromkeys(draft.fields.keys() & {"layers_to_transform", "layers_pattern", "exclude_modules"}),
    }


def _padded(array: Array, axis: int, size: int) -> Array:
    shape = [size - length if number == axis else length for number, length in enumerate(array.shape)]
    return np.concatenate([array, np.zeros(shape, array.dtype)], axis) if shape[axis] else array
