"""Recognising a base model by the first values of each of its tensors."""

from collections.abc import Mapping

import msgspec
import numpy as np

from servable_lora.formats.stored import Values

VALUES = 32

Fingerprint = dict[str, bytes]
"""The first values of each tensor of the base model that training held, as little-endian float32."""


class WeightComparison(msgspec.Struct, frozen=True):
    """Between a fingerprint and a base model's files."""

    compared: int
    differing: int = 0
    distance: float = 0.0
    """Over the tensors that differ, relative to their size."""
    examples: tuple[str, ...] = ()


def encode(values: Values) -> bytes:
    return values.astype("<f4").tobytes()


def decode(raw: bytes) -> Values:
    return np.frombuffer(raw, "<f4", len(raw) // 4)


def compare(live: Fingerprint, stored: Mapping[str, Values], *, other_dtype: bool = False) -> WeightComparison | None:
    """Training may have rounded the stored values to 16 bits. With `other_dtype`, the files may be rounded too."""
    compared, differing, change, size = 0, [], 0.0, 0.0
    with np.errstate(all="ignore"):
        for name in (name for name in live if name in stored):
            held = decode(live[name])[: len(stored[name])]
            original = stored[name][: len(held)].astype(np.float32)
            compared += len(held) > 0
            if len(held) and not _is_rounding_of(held, original, other_dtype):
                differing.append(name)
                change += float(np.square(held - original, dtype=np.float64).sum())
                size += float(np.square(original, dtype=np.float64).sum())
    distance = (change / size) ** 0.5 if size and np.isfinite(change + size) else float(bool(differing))
    return WeightComparison(compared, len(differing), float(f"{distance:.2g}"), (*differing[:3],)) if compared else None


def as_bfloat16(values: Values) -> Values:
    bits = values.astype("<f4").view("<u4")
    return np.frombuffer(((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).astype("<u4"), "<f4")


def is_in_16_bits(values: Values) -> bool:
    with np.errstate(over="ignore"):
        return any(np.array_equal(values, short) for short in (as_bfloat16(values), values.astype(np.float16)))


def _is_rounding_of(held: Values, original: Values, either_way: bool) -> bool:
    """A merged adapter often moves a 16-bit weight by only its last bit, so rounding is matched exactly."""
    if held.tobytes() == original.tobytes():
        return True
    brain, half = as_bfloat16(original), original.astype(np.float16)
    if any(np.array_equal(held, short) for short in (brain, half, as_bfloat16(half), brain.astype(np.float16))):
        return True
    slack = 1e-6 * np.abs(original).max() + either_way * (2.0**-7 * np.abs(original) + 2.0**-24)
    return bool((np.abs(held - original) <= slack).all())
