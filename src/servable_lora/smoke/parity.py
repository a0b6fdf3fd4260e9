"""Comparing vLLM's output with the trained model's. docs/smoke.md shows how well these limits do."""

from collections.abc import Sequence

import numpy as np

from servable_lora.artifacts.evidence import Parity, Probe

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
FLOAT32_FLOOR, HALF_FLOOR = 0.01, 0.25  # two sides that differ by more do not share a base
EXACT_FLOOR = 1e-3  # only float32 on both sides comes this close
USUAL_FLOOR = 0.15  # above this, not even an amplified adapter gives a clear signal
POOLED_UNITS = 3


def beginnings(token_ids: Sequence[int]) -> list[int]:
    """A model that pools gives one answer for a text, so it is asked about the probe's beginnings of these lengths."""
    return list(range(min(len(token_ids), 64), 0, -4))


def unit(probe: Probe) -> float:
    """What stands for one nat in the limits. Scores and vectors have no scale of their own."""
    return 1.0 if probe.task == "generate" else distance(probe.base, [0.0]) / POOLED_UNITS or 1.0


def distance(a: Sequence[float], b: Sequence[float]) -> float:
    return float(np.sqrt(np.mean(np.square(np.subtract(a, b)))))


def measure(
    reference: tuple[Sequence[float], Sequence[float]], served: tuple[Sequence[float], Sequence[float]], gain: float
) -> Parity:
    """Each side is its base model's log-probabilities, and then those with the adapter."""
    want, got = (np.subtract(adapted, base) for base, adapted in (reference, served))
    slope = float(got @ want / (want @ want)) if want.any() else 0.0
    return Parity(slope, distance(list(got), list(want)), distance(reference[0], served[0]), distance(*reference), gain)


def is_clear(parity: Parity) -> bool:
    """Whether the effect stands far enough above rounding to be checked."""
    return parity.signal > CLEAR_SIGNAL * parity.floor


def agrees(parity: Parity) -> bool:
    return abs(parity.slope - 1) <= SLOPE_TOLERANCE and parity.residual <= 2 * parity.floor + 0.05 * parity.signal
