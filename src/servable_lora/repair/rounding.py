"""How much of an update survives when the merged weights are rounded."""

from collections.abc import Iterable

import ml_dtypes
import numpy as np

from servable_lora.repair.arrays import Array

DTYPES = {"bfloat16": np.dtype(ml_dtypes.bfloat16), "float16": np.dtype(np.float16), "float32": np.dtype(np.float32)}


def kept_shares(samples: Iterable[tuple[Array, Array]]) -> dict[str, float]:
    """For each type, `1 - |error|² / |update|²`. A sample is some weights before the update, and after it."""
    size, errors = 0.0, dict.fromkeys(DTYPES, 0.0)
    with np.errstate(all="ignore"):  # an overflow is refused when the weights are written
        for before, after in samples:
            size += float(np.square(after - before).sum())
            for name, dtype in DTYPES.items():
                rounded = [each.astype(np.float32).astype(dtype).astype(np.float64) for each in (before, after)]
                errors[name] += float(
                    np.square(np.nan_to_num(rounded[1] - rounded[0] - (after - before), posinf=0, neginf=0)).sum()
                )
    return {name: round(max(0.0, 1 - error / size), 3) for name, error in errors.items()} if size else {}
