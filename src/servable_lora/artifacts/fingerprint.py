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
    """Compare the values that training held with those in the model's files. Return None if none can be compared.

    Training may have rounded the stored values to 16 bits. With `other_dtype`, the files may be rounded too.
    """
    compared = 0
    differing = []
    squared_change = 0.0
    squared_size = 0.0
    with np.errstate(all="ignore"):
        for name, raw in live.items():
            if name not in stored:
                continue
            held = decode(raw)[: len(stored[name])]
            if len(held) == 0:
                continue

            compared += 1
            original = stored[name][: len(held)].astype(np.float32)
            if not _is_rounding_of(held, original, other_dtype):
                differing.append(name)
                squared_change += float(np.square(held - original, dtype=np.float64).sum())
                squared_size += float(np.square(original, dtype=np.float64).sum())

    if not compared:
        return None
    if squared_size and np.isfinite(squared_change + squared_size):
        distance = (squared_change / squared_size) ** 0.5
    else:
        distance = 1.0 if differing else 0.0
    return WeightComparison(compared, len(differing), float(f"{distance:.2g}"), tuple(differing[:3]))


def as_bfloat16(values: Values) -> Values:
    """Round to the nearest bfloat16, with ties to even, and return the result as float32."""
    bits = values.astype("<f4").view("<u4")
    last_kept_bit = (bits >> 16) & 1
    rounded = (bits + 0x7FFF + last_kept_bit) & 0xFFFF0000
    return np.frombuffer(rounded.astype("<u4"), "<f4")


def is_in_16_bits(values: Values) -> bool:
    with np.errstate(over="ignore"):
        return any(np.array_equal(values, short) for short in (as_bfloat16(values), values.astype(np.float16)))


def _is_rounding_of(held: Values, original: Values, either_way: bool) -> bool:
    """Whether `held` is `original`, apart from rounding. With `either_way`, `original` may be the rounded one.

    A merged adapter often moves a 16-bit weight by only its last bit, so rounding is matched exactly.
    """
    if held.tobytes() == original.tobytes():
        return True

    bfloat16 = as_bfloat16(original)
    float16 = original.astype(np.float16)
    roundings = (bfloat16, float16, as_bfloat16(float16), bfloat16.astype(np.float16))
    if any(np.array_equal(held, rounded) for rounded in roundings):
        return True

    magnitude = np.abs(original)
    rounding_error = 2.0**-7 * magnitude + 2.0**-24
    slack = 1e-6 * magnitude.max() + either_way * rounding_error
    return bool((np.abs(held - original) <= slack).all())
