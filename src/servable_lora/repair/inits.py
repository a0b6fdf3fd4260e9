"""PiSSA, OLoRA and their kin, as plain LoRA.

They move `scale * B0 @ A0` out of the base and start the adapter there. On the original base, the trained model's
update is `scale * (B @ A - B0 @ A0)`, which is LoRA of twice the rank.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import msgspec
import numpy as np

from servable_lora.model import keys
from servable_lora.model.adapter import WEIGHTS_FILES
from servable_lora.model.config import changes_base
from servable_lora.model.headers import read_header
from servable_lora.repair import arrays, names, updates
from servable_lora.repair.arrays import Array, precise
from servable_lora.repair.draft import Draft, RefusalError
from servable_lora.repair.originals import Originals
from servable_lora.repair.updates import Update

_ASK = "Give the adapter as it was before the first step with --initial-adapter."
_LEAST_LIKENESS = 0.1  # training leaves an adapter close to its start, and an unrelated base's start is at right angles


def read_initial(folder: Path) -> dict[str, Array]:
    weights = next((folder / name for name in WEIGHTS_FILES if (folder / name).is_file()), None)
    if weights is None:
        raise RefusalError("The initial adapter's folder holds no weights.", _ASK)
    return {names.saved_name(key): arrays.read(entry) for key, entry in read_header(weights).items()}


def convert(draft: Draft, originals: Originals, initial: Mapping[str, Array] | None) -> None:
    case = draft.case()
    if case.init == "nora":  # it only draws the first A
        draft.fields["init_lora_weights"] = True
        draft.did("plain-init", "Set init_lora_weights, which vLLM rejects needlessly, to true.")
    if not (case.init and changes_base(case.init)):
        return
    converted, likeness = {}, []
    for module, update in updates.unpack(draft).items():
        if update.embedding:  # PEFT starts these as it does plain LoRA
            converted[module] = update
            continue
        if keys.fused_experts(module):
            raise RefusalError(f"What {case.init} did to fused experts is not known.", "Merge it with PEFT.")
        entry = originals.find(f"{module}.weight")
        weight = None if entry is None or (case.base and case.base.quantization) else precise(arrays.read(entry))
        weight = weight.T if weight is not None and draft.fields.get("fan_in_fan_out") else weight
        if weight is not None and weight.shape != (update.b.shape[1], update.a.shape[2]):
            raise RefusalError(f"{module} does not have the base's shape.", "Give the base that was trained on.")
        if initial is not None:
            a0, b0 = _saved(initial, module, update, case.init, weight)
        elif weight is None or case.init not in ("pissa", "olora") or (case.training and case.training.quantization):
            reason = (
                "the base's unquantized weights" if case.init in ("pissa", "olora") else "random or data-driven steps"
            )
            raise RefusalError(
                f"The start that {case.init} made depends on {reason}, and cannot be recomputed here.", _ASK
            )
        else:
            a0, b0 = _olora(weight, update.rank) if case.init == "olora" else _pissa(weight, update, module)
            likeness.append(_cosine(precise(update.a[0]), precise(update.b[0]), a0, b0))
        a, b = np.concatenate([precise(update.a[0]), a0]), np.concatenate([precise(update.b[0]), -b0], 1)
        untrained = np.array_equal(a0, a[: update.rank]) and np.array_equal(b0, b[:, : update.rank])
        converted[module] = Update(a[None], (0 * b if untrained else b)[None], update.scale)
    if likeness and np.median(likeness) < _LEAST_LIKENESS:
        raise RefusalError(
            f"The adapter is nothing like the start that {case.init} makes of this base.",
            f"Give the base that was trained on. If this is it: {_ASK[0].lower()}{_ASK[1:]}",
        )
    updates.pack(draft, converted)
    settings = ("corda_config", "astra_config", "lora_ga_config")
    draft.fields |= {"init_lora_weights": True, **dict.fromkeys(draft.fields.keys() & settings)}
    plain = dataclasses.replace(draft.source.adapter, is_pissa_helper=False)
    draft.source = dataclasses.replace(draft.source, adapter=plain)
    if training := draft.source.training:
        draft.source = dataclasses.replace(
            draft.source, training=msgspec.structs.replace(training, init_lora_weights=None)
        )
    start = "the saved initial adapter" if initial is not None else "the start recomputed from the base"
    draft.did("plain-init", f"Converted {case.init} to plain LoRA of rank {draft.fields['r']}, with {start}.")


def _cosine(a: Array, b: Array, a0: Array, b0: Array) -> float:
    """Between `b @ a` and `b0 @ a0`, without forming either."""

    def inner(a: Array, b: Array, a0: Array, b0: Array) -> float:
        return float(np.sum((b.T @ b0) * (a @ a0.T), dtype=np.float64))

    return inner(a, b, a0, b0) / ((inner(a, b, a, b) * inner(a0, b0, a0, b0)) ** 0.5 or 1.0)


def _saved(
    initial: Mapping[str, Array], module: str, update: Update, init: str, weight: Array | None
) -> tuple[Array, Array]:
    a0, b0 = (initial.get(key) for key in keys.factor_keys(module, False))
    if a0 is None or b0 is None or (a0.shape, b0.shape) != (update.a.shape[1:], update.b.shape[1:]):
        raise RefusalError(f"The initial adapter has no factors of the right shape for {module}.", _ASK)
    a0, b0 = precise(a0), precise(b0)
    if weight is not None and init.startswith(("pissa", "olora")):
        # Both start from the weight's projection onto B's columns or A's rows. A trained or foreign adapter is none.
        scale = 1.0 if init == "olora" else update.scale
        sides = [(b0.T @ weight, scale * (b0.T @ b0) @ a0), (weight @ a0.T, scale * b0 @ (a0 @ a0.T))]
        in_16_bits = any(np.array_equal(a0, a0.astype(short)) for short in (ml_dtypes.bfloat16, np.float16))
        limit = 0.02 if in_16_bits else 0.003
        if not any(np.linalg.norm(seen - own) < limit * np.linalg.norm(seen) for seen, own in sides):
            raise RefusalError(f"The initial adapter is not what {init} makes of this base ({module}).", _ASK)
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
