"""Converting initializations that change the base weights (PiSSA, OLoRA, CorDA) to plain LoRA.

They move `scale * B0 @ A0` out of the base and start the adapter there. On the original base, the trained model's
update is `scale * (B @ A - B0 @ A0)`, which is LoRA of twice the rank.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import msgspec
import numpy as np

from servable_lora.artifacts import keys
from servable_lora.artifacts.adapter import WEIGHTS_FILES
from servable_lora.artifacts.lora_config import changes_base
from servable_lora.errors import RefusalError
from servable_lora.formats.headers import read_header
from servable_lora.repair import arrays, names, updates
from servable_lora.repair.arrays import Array, LazyArray, as_float
from servable_lora.repair.base_weights import BaseWeights, wrong_shape
from servable_lora.repair.editable import EditableAdapter
from servable_lora.repair.updates import Update

_ASK = "Pass the adapter as it was before the first step with --initial-adapter."
_MAX_SAMPLE_WIDTH = 1024  # a dry run computes only a few narrow layers
_MIN_SIMILARITY = 0.1  # a trained adapter stays close to its initial value, and is orthogonal to an unrelated model's


def read_initial(folder: Path) -> dict[str, LazyArray]:
    weights = next((folder / name for name in WEIGHTS_FILES if (folder / name).is_file()), None)
    if weights is None:
        raise RefusalError("The initial adapter's folder holds no weights.", _ASK)
    return {names.saved_name(key): LazyArray.in_file(entry) for key, entry in read_header(weights).items()}


def convert(adapter: EditableAdapter, base_weights: BaseWeights, initial: Mapping[str, LazyArray] | None) -> None:
    check = adapter.check
    if check.init == "nora":  # it only draws the first lora_A
        adapter.fields |= {"init_lora_weights": True}
        adapter.record("plain-init", "Set init_lora_weights to true, since this method leaves the base weights alone.")
    if not (check.init and changes_base(check.init)):
        return
    converted, similarity, transposed = {}, [], adapter.fields.get("fan_in_fan_out")
    linear = [pair for pair in check.adapter.pairs if not pair.embedding]  # PEFT initializes embeddings as usual
    widths = {pair.module: min(pair.weight_shape) for pair in linear if pair.is_matrices}
    sample = sorted((module for module in widths if widths[module] <= _MAX_SAMPLE_WIDTH), key=widths.__getitem__)[:3]
    for module, update in updates.unpack(adapter, linear, sample).items():
        if keys.fused_experts(module):
            raise RefusalError(f"What {check.init} did to fused experts is not known.", "Merge it with PEFT.")
        entry = None if check.base and check.base.quantization else base_weights.find(f"{module}.weight")
        if entry and entry.shape[:: -1 if transposed else 1] != (update.b.shape[1], update.a.shape[2]):
            raise wrong_shape(module)
        recomputable = check.init in ("pissa", "olora")
        if initial is None and not (entry and recomputable and not (check.training and check.training.quantization)):
            reason = "the unquantized base weights" if recomputable else "random or data-driven steps"
            raise RefusalError(
                f"The {check.init} initialization depends on {reason}, and cannot be repeated here.", _ASK
            )
        if adapter.dry_run and module not in sample:  # for all layers, the rest can take hours
            a, b = np.broadcast_to(update.a[:, :1], (1, 2 * update.rank, update.a.shape[2])), update.b[:, :, :1]
            converted[module] = update._replace(a=a, b=np.broadcast_to(b, (*b.shape[:2], 2 * update.rank)))
            continue
        weight = as_float(arrays.read(entry)).transpose((1, 0) if transposed else (0, 1)) if entry else None
        if initial is not None:
            a0, b0 = _saved(initial, module, update, check.init, weight)
        else:
            assert weight is not None
            a0, b0 = _olora(weight, update.rank) if check.init == "olora" else _pissa(weight, update, module)
            similarity.append(_cosine(as_float(update.a[0]), as_float(update.b[0]), a0, b0))
        a, b = np.concatenate([as_float(update.a[0]), a0]), np.concatenate([as_float(update.b[0]), -b0], 1)
        untrained = np.array_equal(a0, a[: update.rank]) and np.array_equal(b0, b[:, : update.rank])
        converted[module] = Update(a[None], (0 * b if untrained else b)[None], update.scale)
    if similarity and np.median(similarity) < _MIN_SIMILARITY:
        raise RefusalError(
            f"The adapter is unrelated to the {check.init} initialization of this base model.",
            f"Check that this is the base model that was trained on. {_ASK}",
        )
    updates.pack(adapter, converted)
    settings = ("corda_config", "astra_config", "lora_ga_config")
    adapter.fields |= {"init_lora_weights": True, **dict.fromkeys(adapter.fields.keys() & settings)}
    adapter.source = adapter.source.updated(
        adapter=dataclasses.replace(adapter.source.adapter, is_pissa_helper=False),
        training=check.training and msgspec.structs.replace(check.training, init_lora_weights=None),
    )
    start = "the saved initial adapter" if initial is not None else "the initialization recomputed from the base model"
    adapter.record("plain-init", f"Converted {check.init} to plain LoRA of rank {adapter.fields['r']}, with {start}.")


def _cosine(a: Array, b: Array, a0: Array, b0: Array) -> float:
    """Between `b @ a` and `b0 @ a0`, without forming either."""

    def inner(a: Array, b: Array, a0: Array, b0: Array) -> float:
        return float(np.sum((b.T @ b0) * (a @ a0.T), dtype=np.float64))

    return inner(a, b, a0, b0) / ((inner(a, b, a, b) * inner(a0, b0, a0, b0)) ** 0.5 or 1.0)


def _saved(
    initial: Mapping[str, LazyArray], module: str, update: Update, init: str, weight: Array | None
) -> tuple[Array, Array]:
    a, b = (initial.get(key) for key in keys.lora_keys(module, False))
    if a is None or b is None or (a.shape, b.shape) != (update.a.shape[1:], update.b.shape[1:]):
        raise RefusalError(f"The initial adapter has no LoRA weights of the right shape for {module}.", _ASK)
    a0, b0 = as_float(a.load()), as_float(b.load())
    if weight is not None and init.startswith(("pissa", "olora")):
        # Both start from the weight's projection onto B's columns or A's rows. A trained or unrelated adapter does not.
        scale = 1.0 if init == "olora" else update.scale
        sides = [(b0.T @ weight, scale * (b0.T @ b0) @ a0), (weight @ a0.T, scale * b0 @ (a0 @ a0.T))]
        in_16_bits = any(np.array_equal(a0, a0.astype(short)) for short in (ml_dtypes.bfloat16, np.float16))
        limit = 0.02 if in_16_bits else 0.003
        if not any(np.linalg.norm(seen - own) < limit * np.linalg.norm(seen) for seen, own in sides):
            raise RefusalError(
                f"The initial adapter is not the {init} initialization of this base model ({module}).", _ASK
            )
    return a0, b0


def _olora(weight: Array, rank: int) -> tuple[Array, Array]:
    """The leading part of the weight's QR decomposition, which only its first columns decide."""
    q = np.linalg.qr(weight[:, :rank].astype(np.float64))[0].astype(weight.dtype)
    return q.T @ weight, q


def _pissa(weight: Array, update: Update, module: str) -> tuple[Array, Array]:
    """The weight's leading singular components, over the scale."""
    rank, wide = update.rank, weight.shape[0] <= weight.shape[1]
    matrix = (weight if wide else weight.T).astype(np.float64)
    squares, vectors = np.linalg.eigh(matrix @ matrix.T)
    values = np.sqrt(np.maximum(squares[::-1], 0))
    if rank > len(values) or values[rank - 1] - values[rank : rank + 1].sum() < 1e-5 * values[0]:
        raise RefusalError(f"Two singular values of {module} are too close to say which PiSSA took.", _ASK)
    basis, size = vectors[:, : -rank - 1 : -1], np.sqrt(values[:rank] / abs(update.scale))
    left, right = basis * size, (basis / (size * update.scale)).T @ matrix
    a0, b0 = (right, left) if wide else (left.T, right.T)
    return a0.astype(weight.dtype), b0.astype(weight.dtype)
