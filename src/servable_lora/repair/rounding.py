"""Measure how much of an update survives when the merged weights are rounded."""

from collections.abc import Iterable

import ml_dtypes
import numpy as np

from servable_lora.repair.arrays import Array

DTYPES: dict[str, np.dtype[np.generic]] = {
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
}


def kept_shares(samples: Iterable[tuple[Array, Array]]) -> dict[str, float]:
    """Return the share of the update that each type keeps, which is `1 - |error|² / |update|²`.

    Each sample holds some weights before the update, and the same weights after it.
    """
    size = 0.0
    errors = dict.fromkeys(DTYPES, 0.0)
    with np.errstate(all="ignore"):  # an overflow is refused when the weights are written
        for before, after in samples:
            update = after - before
            size += float(np.square(update).sum())
            for name, dtype in DTYPES.items():
                rounded_update = _rounded(after, dtype) - _rounded(before, dtype)
                difference = np.nan_to_num(rounded_update - update, posinf=0, neginf=0)
                errors[name] += float(np.square(difference).sum())

    if not size:
        return {}
    return {name: round(max(0.0, 1 - error / size), 3) for name, error in errors.items()}


def _rounded(values: Array, dtype: np.dtype[np.generic]) -> Array:
    return values.astype(np.float32).astype(dtype).astype(np.float64)
