"""Convert initializations that change the base weights (PiSSA, OLoRA, CorDA) to plain LoRA.

They move `scale * B0 @ A0` out of the base and start the adapter there. On the original base, the trained model's
update is `scale * (B @ A - B0 @ A0)`, which is LoRA of twice the rank.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import ml_dtypes
import msgspec
import numpy as np

from servable_lora.artifacts import keys
from servable_lora.artifacts.adapter import WEIGHTS_FILES, LoraPair
from servable_lora.artifacts.evidence import RepairKind
from servable_lora.artifacts.lora_config import changes_base
from servable_lora.errors import RefusalError
from servable_lora.formats.headers import read_header
from servable_lora.repair import arrays, names, updates
from servable_lora.repair.arrays import Array, LazyArray, as_float
from servable_lora.repair.base_weights import BaseWeights, wrong_shape
from servable_lora.repair.editable import EditableAdapter
from servable_lora.repair.updates import Update
from servable_lora.rules import Check

_ASK = "Pass the adapter as it was before the first step with --initial-adapter."
_MAX_SAMPLE_WIDTH = 1024  # a dry run computes only a few narrow layers
_MIN_SIMILARITY = 0.1  # a trained adapter stays close to its initial value, and is orthogonal to an unrelated model's


def read_initial(folder: Path) -> dict[str, LazyArray]:
    for name in WEIGHTS_FILES:
        path = folder / name
        if path.is_file():
            return {names.saved_name(key): LazyArray.in_file(entry) for key, entry in read_header(path).items()}
    raise RefusalError("The initial adapter's folder holds no weights.", _ASK)


def convert(adapter: EditableAdapter, base_weights: BaseWeights, initial: Mapping[str, LazyArray] | None) -> None:
    check = adapter.check
    if check.facts.init == "nora":  # it only draws the first lora_A
        adapter.fields |= {"init_lora_weights": True}
        adapter.record(
            RepairKind.PLAIN_INIT, "Set init_lora_weights to true, since this method leaves the base weights alone."
        )
    if not (check.facts.init and changes_base(check.facts.init)):
        return

    updates.pack(adapter, _plain_updates(adapter, base_weights, initial, check.facts.init))
    init_configs = adapter.fields.keys() & {"corda_config", "astra_config", "lora_ga_config"}
    adapter.fields |= {"init_lora_weights": True, **dict.fromkeys(init_configs)}

    training = check.facts.training
    if training:
        training = msgspec.structs.replace(training, init_lora_weights=None)
    converted = dataclasses.replace(adapter.facts.adapter, is_pissa_helper=False)
    adapter.facts = dataclasses.replace(adapter.facts, adapter=converted, training=training)
    start = "the saved initial adapter" if initial is not None else "the initialization recomputed from the base model"
    adapter.record(
        RepairKind.PLAIN_INIT,
        f"Converted {check.facts.init} to plain LoRA of rank {adapter.fields['r']}, with {start}.",
    )


def _plain_updates(
    adapter: EditableAdapter, base_weights: BaseWeights, initial: Mapping[str, LazyArray] | None, init: str
) -> dict[str, Update]:
    """Return the update that each linear module makes to the original base model."""
    check = adapter.check
    transposed = adapter.fields.get("fan_in_fan_out")
    is_quantized = check.base is not None and check.base.quantization
    linear = [pair for pair in check.adapter.pairs if not pair.embedding]  # PEFT initializes embeddings as usual
    sample = _narrowest_modules(linear)

    converted = {}
    similarities = []
    for module, update in updates.unpack(adapter, linear, sample).items():
        if keys.fused_experts(module):
            raise RefusalError(f"What {init} did to fused experts is not known.", "Merge it with PEFT.")
        entry = None if is_quantized else base_weights.find(f"{module}.weight")
        shape = (update.b.shape[1], update.a.shape[2])
        if transposed:
            shape = shape[::-1]
        if entry and entry.shape != shape:
            raise wrong_shape(module)
        if initial is None:
            _check_repeatable(check, init, has_base_weight=entry is not None)
        if adapter.dry_run and module not in sample:  # for all layers, the rest can take hours
            converted[module] = _placeholder(update)
            continue

        weight = None
        if entry:
            weight = as_float(arrays.read(entry))
            if transposed:
                weight = weight.T
        if initial is not None:
            a0, b0 = _saved(initial, module, update, init, weight)
        else:
            assert weight is not None
            if init == "olora":
                a0, b0 = _olora(weight, update.rank)
            else:
                a0, b0 = _pissa(weight, update, module)
            similarities.append(_cosine(as_float(update.a[0]), as_float(update.b[0]), a0, b0))
        converted[module] = _without_start(update, a0, b0)

    if similarities and np.median(similarities) < _MIN_SIMILARITY:
        raise RefusalError(
            f"The adapter is unrelated to the {init} initialization of this base model.",
            f"Check that this is the base model that was trained on. {_ASK}",
        )
    return converted


def _narrowest_modules(pairs: Sequence[LoraPair]) -> list[str]:
    """Return the few modules that a dry run computes."""
    widths = {pair.module: min(pair.weight_shape) for pair in pairs if pair.is_matrices}
    narrow = [module for module, width in widths.items() if width <= _MAX_SAMPLE_WIDTH]
    return sorted(narrow, key=lambda module: widths[module])[:3]


def _check_repeatable(check: Check, init: str, *, has_base_weight: bool) -> None:
    """Refuse an initialization that cannot be computed again from the base model."""
    was_quantized = check.facts.training is not None and check.facts.training.quantization
    if init not in ("pissa", "olora"):
        reason = "random or data-driven steps"
    elif was_quantized or not has_base_weight:
        reason = "the unquantized base weights"
    else:
        return
    raise RefusalError(f"The {init} initialization depends on {reason}, and cannot be repeated here.", _ASK)


def _placeholder(update: Update) -> Update:
    """Return an update that has the shapes of the converted one, but not its values."""
    rank = 2 * update.rank
    a = np.broadcast_to(update.a[:, :1], (1, rank, update.a.shape[2]))
    b = np.broadcast_to(update.b[:, :, :1], (*update.b.shape[:2], rank))
    return update._replace(a=a, b=b)


def _without_start(update: Update, a0: Array, b0: Array) -> Update:
    """Return `scale * (B @ A - B0 @ A0)` as an update of twice the rank."""
    a = np.concatenate([as_float(update.a[0]), a0])
    b = np.concatenate([as_float(update.b[0]), -b0], axis=1)
    is_untrained = np.array_equal(a0, a[: update.rank]) and np.array_equal(b0, b[:, : update.rank])
    if is_untrained:
        b = 0 * b
    return Update(a[None], b[None], update.scale)


def _cosine(a: Array, b: Array, a0: Array, b0: Array) -> float:
    """Return the cosine between `b @ a` and `b0 @ a0`, without computing either product."""

    def inner(a: Array, b: Array, a0: Array, b0: Array) -> float:
        return float(np.sum((b.T @ b0) * (a @ a0.T), dtype=np.float64))

    product = inner(a, b, a0, b0)
    norms: float = (inner(a, b, a, b) * inner(a0, b0, a0, b0)) ** 0.5
    return product / (norms or 1.0)


def _saved(
    initial: Mapping[str, LazyArray], module: str, update: Update, init: str, weight: Array | None
) -> tuple[Array, Array]:
    """Return a module's A0 and B0 from the initial adapter. Check them against the base weight where possible."""
    key_a, key_b = keys.lora_keys(module, embedding=False)
    a = initial.get(key_a)
    b = initial.get(key_b)
    if a is None or b is None or (a.shape, b.shape) != (update.a.shape[1:], update.b.shape[1:]):
        raise RefusalError(f"The initial adapter has no LoRA weights of the right shape for {module}.", _ASK)

    a0 = as_float(a.load())
    b0 = as_float(b.load())
    if weight is not None and init.startswith(("pissa", "olora")):
        scale = 1.0 if init == "olora" else update.scale
        if not _is_projection(weight, a0, b0, scale):
            raise RefusalError(
                f"The initial adapter is not the {init} initialization of this base model ({module}).", _ASK
            )
    return a0, b0


def _is_projection(weight: Array, a0: Array, b0: Array, scale: float) -> bool:
    """Whether `scale * b0 @ a0` is the weight's projection onto the columns of `b0` or the rows of `a0`.

    PiSSA and OLoRA both start from such a projection. A trained or unrelated adapter is not one.
    """
    on_columns = (b0.T @ weight, scale * (b0.T @ b0) @ a0)
    on_rows = (weight @ a0.T, scale * b0 @ (a0 @ a0.T))
    in_16_bits = any(np.array_equal(a0, a0.astype(dtype)) for dtype in (ml_dtypes.bfloat16, np.float16))
    limit = 0.02 if in_16_bits else 0.003
    for of_weight, of_adapter in (on_columns, on_rows):
        if np.linalg.norm(of_weight - of_adapter) < limit * np.linalg.norm(of_weight):
            return True
    return False


def _olora(weight: Array, rank: int) -> tuple[Array, Array]:
    """Return A0 and B0: the leading part of the weight's QR decomposition, which only its first columns decide."""
    q = np.linalg.qr(weight[:, :rank].astype(np.float64))[0].astype(weight.dtype)
    return q.T @ weight, q


def _pissa(weight: Array, update: Update, module: str) -> tuple[Array, Array]:
    """Return A0 and B0, whose product is the weight's leading singular components divided by the scale."""
    rank = update.rank
    is_wide = weight.shape[0] <= weight.shape[1]
    matrix = weight if is_wide else weight.T
    matrix = matrix.astype(np.float64)

    squares, vectors = np.linalg.eigh(matrix @ matrix.T)
    values = np.sqrt(np.maximum(squares[::-1], 0))
    first_left_out = values[rank] if rank < len(values) else 0.0
    if rank > len(values) or values[rank - 1] - first_left_out < 1e-5 * values[0]:
        raise RefusalError(f"Two singular values of {module} are too close to say which PiSSA took.", _ASK)

    basis = vectors[:, : -rank - 1 : -1]
    lengths = np.sqrt(values[:rank] / abs(update.scale))
    left = basis * lengths
    right = (basis / (lengths * update.scale)).T @ matrix
    if is_wide:
        return right.astype(weight.dtype), left.astype(weight.dtype)
    return left.T.astype(weight.dtype), right.T.astype(weight.dtype)
