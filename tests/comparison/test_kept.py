import numpy as np
import pytest

from servable_lora.comparison import kept

POSITIONS = np.arange(400)


def share(scale, noise, rounding=0.0, seed=0):
    random = np.random.default_rng(seed)
    want = random.normal(size=len(POSITIONS))
    return kept.of_outputs(want, scale * want + noise * random.normal(size=len(POSITIONS)), POSITIONS, rounding)


@pytest.mark.parametrize(
    ("scale", "noise", "rounding", "about", "result"),
    [
        (1, 0, 0, 1, "same"),
        (0.92, 0.05, 0, 0.92, "same"),
        (0.85, 0, 0, 0.85, "differs"),
        (0, 0, 0, 0, "differs"),
        (2, 0, 0, 2, "differs"),
        (1, 0.5, 0, 0.75, "differs"),
        (1, 5, 0, 0, "differs"),
        (1, 0.3, 0.3, 1, "same"),
        (1, 2, 2.5, 1, "not-compared"),
    ],
)
def test_the_share_and_its_verdict(scale, noise, rounding, about, result):
    found = share(scale, noise, rounding)
    assert found.share == pytest.approx(about, abs=0.02 + 0.1 * min(noise, 2))
    assert kept.adapter_stage(found, "", "", "").result == result


def test_the_interval_holds_the_true_share_about_as_often_as_it_claims():
    intervals = [share(0.7, 0.3, rounding=0.3, seed=seed) for seed in range(60)]
    assert sum(found.low <= 0.7 <= found.high for found in intervals) >= 52
