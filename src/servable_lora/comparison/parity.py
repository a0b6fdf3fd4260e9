"""Comparing an engine's output with the trained model's. docs/benchmarks.md shows how well these limits do.

Let `want` be the trained model's log-probabilities minus its base's, and `got` the same on the server. The noise floor
is the root mean square of the difference between the two bases. The slope of `got` against `want` must be near 1, and
what is left must be small beside the floor and the effect. An effect that is too weak to measure is amplified on both
sides, by raising `lora_alpha` in a temporary copy.
"""

from collections.abc import Sequence

import numpy as np

from servable_lora.artifacts.evidence import Parity, Probe
from servable_lora.comparison import kept
from servable_lora.rules import Check

PROBE_TEXT = (
    "The river runs past the old mill, and in spring the water rises to the second step. A baker opens her shop at "
    "six, when the street is still quiet. If a train travels 120 km in two hours, its mean speed is 60 km/h.\n"
    "def area(width, height):\n    return width * height\n"
    "Question: which is heavier, a litre of water or a litre of oil?\nAnswer: the water, by about a tenth. "
    "Merci beaucoup, et bonne journée. Please list three fruits: apple, pear, plum."
)
PROBE_TOKENS = 128

SLOPE_TOLERANCE = 0.1
CLEAR_SIGNAL = 10  # times the floor
FLOAT32_FLOOR = 0.01  # two sides that differ by more do not share a base
HALF_FLOOR = 0.25  # the same limit for 16-bit types
EXACT_FLOOR = 1e-3  # only float32 on both sides comes this close
USUAL_FLOOR = 0.15  # above this, not even an amplified adapter gives a clear signal
POOLED_UNITS = 3
SERVE_TRAINED_BASE = "Serve the model, and the revision, that the adapter was trained on."


def beginnings(token_ids: Sequence[int]) -> list[int]:
    """Return the lengths of the probe's prefixes to ask about. A model that pools gives only one answer for a text."""
    return list(range(min(len(token_ids), 64), 0, -4))


def unit(probe: Probe) -> float:
    """Return the amount that counts as one nat in the limits. Scores and vectors have no scale of their own."""
    if probe.task == "generate":
        return 1.0
    scale = distance(probe.base, [0.0]) / POOLED_UNITS
    return scale or 1.0


def distance(a: Sequence[float], b: Sequence[float]) -> float:
    return float(np.sqrt(np.mean(np.square(np.subtract(a, b)))))


def measure(
    reference: tuple[Sequence[float], Sequence[float]], served: tuple[Sequence[float], Sequence[float]], gain: float
) -> Parity:
    """Compare the adapter's effect on the two sides.

    Each side is a pair: its base model's log-probabilities, and then those with the adapter.
    """
    reference_base, reference_adapted = reference
    served_base, served_adapted = served
    want = np.subtract(reference_adapted, reference_base)
    got = np.subtract(served_adapted, served_base)

    slope = 0.0
    if want.any():
        slope = float(got @ want / (want @ want))
    floor = distance(reference_base, served_base)
    return Parity(
        slope=slope,
        residual=distance(list(got), list(want)),
        floor=floor,
        signal=distance(reference_base, reference_adapted),
        gain=gain,
        kept=kept.of_outputs(want, got, np.arange(len(want)), 2 * floor),
    )


def is_clear(parity: Parity) -> bool:
    """Whether the effect stands far enough above rounding to be checked."""
    return parity.signal > CLEAR_SIGNAL * parity.floor


def agrees(parity: Parity) -> bool:
    residual_limit = 2 * parity.floor + 0.05 * parity.signal
    return abs(parity.slope - 1) <= SLOPE_TOLERANCE and parity.residual <= residual_limit


def is_quantized(check: Check) -> bool:
    sides = (check.facts.training, check.base, check.engine)
    return any(side and side.quantization for side in sides)
