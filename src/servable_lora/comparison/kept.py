"""How much of a fine-tune is left. The same measure serves for outputs and for weights.

`want` is the change that training made, and `got` the change that the other side has. The part of `got` that points
along `want` gives the scale, and the rest is noise. docs/compare.md explains the measure.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from servable_lora.artifacts.evidence import MOSTLY_KEPT
from servable_lora.artifacts.stages import Kept, Stage

Numbers = NDArray[np.float64]

_TOO_MUCH = 2 - MOSTLY_KEPT
_CLEAR_WIDTH = 0.2
"""An interval that is no wider than this decides, even if the limit lies inside it."""
_RESAMPLES = 1000


class Sums(NamedTuple):
    """Each field has one number for each of many groups, such as the positions of a text."""

    want_want: Numbers
    got_want: Numbers
    noise: Numbers
    """The sum of the squared noise that counts against the fine-tune. It may be negative in a single group."""


def of_outputs(want: Numbers, got: Numbers, positions: NDArray[np.intp], rounding: float) -> Kept | None:
    """`positions` numbers the position of each value. Noise up to `rounding`, as a root mean square, does not count."""
    if not want.any():
        return None
    scale = got @ want / (want @ want)
    noise = np.square(got - scale * want) - rounding**2
    by_position = [np.bincount(positions, weights=values) for values in (want * want, got * want, noise)]
    return estimate(Sums(*np.array(by_position, np.float64)))


def estimate(sums: Sums, estimated_noise: Numbers | None = None, doubt: float = 1.0) -> Kept:
    """Find the interval by resampling the groups.

    `estimated_noise` is further noise, which may really be `doubt` times as large or as small.
    """
    groups = len(sums.want_want)
    resampled = np.random.default_rng(0).integers(groups, size=(_RESAMPLES, groups))

    def shares(chosen: NDArray[np.integer[Any]], factor: float) -> Numbers:
        want_want, got_want, noise = (values[chosen].sum(axis=1) for values in sums)
        if estimated_noise is not None:
            noise += factor * estimated_noise[chosen].sum(axis=1)
        with np.errstate(all="ignore"):
            scale = got_want / want_want
            above_noise = 1 - np.maximum(noise, 0) / want_want
        lower: Numbers = np.minimum(scale, np.maximum(scale, 1) * above_noise)
        return np.maximum(lower, 0)

    share = shares(np.arange(groups)[None], 1.0)[0]
    low = min(np.nanpercentile(shares(resampled, doubt), 2.5), share)
    high = max(np.nanpercentile(shares(resampled, 1 / doubt), 97.5), share)
    scale = sums.got_want.sum() / sums.want_want.sum()
    return Kept(*(round(float(number), 3) for number in (share, low, high, scale)))


def adapter_stage(kept: Kept, source: str, if_lost: str, if_unclear: str) -> Stage:
    """Judge the share. `source` says how it was measured, and the last two arguments are remedies."""
    figures = f"{source}, {kept.in_words()}."
    is_clear = kept.high - kept.low <= _CLEAR_WIDTH
    is_outside = kept.high < MOSTLY_KEPT or kept.low > _TOO_MUCH
    if not (is_clear or is_outside):
        return Stage("adapter", "not-compared", f"{figures} That is too uncertain for a verdict.", if_unclear)
    if MOSTLY_KEPT <= kept.share <= _TOO_MUCH and kept.scale <= _TOO_MUCH:
        return Stage("adapter", "same", figures)
    return Stage("adapter", "differs", f"{figures} {_in_what_way(kept)}".rstrip(), if_lost)


def is_missing(kept: Kept) -> bool:
    return abs(kept.scale) < 0.05


def _in_what_way(kept: Kept) -> str:
    if is_missing(kept):
        return "Next to nothing of the adapter is there."
    if kept.share < kept.scale - 0.05 and kept.share < MOSTLY_KEPT:
        return "Other changes drown it, such as those of quantization or of another base model."
    if abs(kept.scale - 2) < 0.1:
        return "The adapter is applied twice, or at twice its scale."
    if kept.scale > 1:
        return "The adapter is applied too strongly."
    return ""
