"""Compare one pass of the live model with the model from the files.

Rounding in 16 bits adds up over a deep model, until it hides the loss of a whole layer. So each layer is given the live
model's own input, and only its own rounding counts. What the layers that stand out do to the log-probabilities is then
measured in float32, so that changes which cancel out or hardly matter still pass.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch

from servable_lora.training.forward.job import Job
from servable_lora.training.forward.outputs import Floats, Outputs, distance, overall
from servable_lora.training.forward.streamed_model import StreamedModel

EXACT = 1e-4
"""Up to this distance, nothing more is measured. Kernels in float32 stay well below it."""
_ROUNDINGS_IN_32_BITS = 0.5
_ROUNDINGS_IN_16_BITS = 2.5
_ROUNDINGS_IF_QUANTIZED = 4.0
"""How many times as far as bfloat16 the live model may be from float32, by how it computes."""
_SHARE_OF_EFFECT = 0.02
_SHARE_OF_ALL_ROUNDING = 0.25
"""A difference does not matter if it is under these shares of the adapter's effect and of a server's own rounding."""


class Difference(NamedTuple):
    distance: float = 0.0
    """What the layers that stand out do to the log-probabilities. It is NaN if the files gave no numbers."""
    rounding: float = 0.0
    """What rounding in the same layers does to them."""
    differs: bool = False
    layer: str | None = None


class LayerByLayer:
    def __init__(self, model: StreamedModel, job: Job, live: Outputs, gain: float) -> None:
        self._model = model
        self._job = job
        self._live = live
        self._gain = gain
        self._typical = job.settings.has_experts

        self._roundings = _ROUNDINGS_IN_32_BITS
        if job.settings.is_quantized:
            self._roundings = _ROUNDINGS_IF_QUANTIZED
        elif job.settings.in_16_bits:
            self._roundings = _ROUNDINGS_IN_16_BITS

    def difference(self) -> Difference:
        exact = self._on_live_inputs(torch.float32)
        errors = self._errors(self._live, exact)
        if not math.isfinite(distance(exact, exact)):
            return Difference(math.nan)
        if max(errors.values()) <= EXACT:
            return Difference()

        rounded = self._on_live_inputs(torch.bfloat16)
        roundings = self._errors(rounded, exact)
        standing_out = [name for name, error in errors.items() if error > self._roundings * roundings[name] + EXACT]
        if not standing_out:
            return Difference()

        unchanged = self._run(torch.float32)
        apart = self._effect(self._live, exact, standing_out, unchanged)
        rounding = self._effect(rounded, exact, standing_out, unchanged)
        all_rounding = distance(self._run(torch.bfloat16), unchanged, typical=self._typical)
        limit = max(self._roundings * rounding, _SHARE_OF_ALL_ROUNDING * all_rounding) + self._share_of_effect()
        return Difference(apart, rounding, apart > limit, self._first_layer(exact, standing_out))

    def _run(self, dtype: torch.dtype) -> Outputs:
        return self._model.run(self._job.ids, self._gain, self._live, dtype, lambda _name, _state: None)

    def _on_live_inputs(self, dtype: torch.dtype) -> Outputs:
        def live_state(name: str, state: Floats) -> Floats | None:
            return self._live.states[name] if _are_alike(self._live, name, state) else None

        return self._model.run(self._job.ids, self._gain, self._live, dtype, live_state)

    def _errors(self, outputs: Outputs, exact: Outputs) -> dict[str | None, float]:
        """Return each layer's relative error, and under None the distance between the log-probabilities."""
        errors: dict[str | None, float] = {}
        for name, state in exact.states.items():
            if _are_alike(outputs, name, state):
                sizes = np.maximum(np.square(state).sum(1), 1e-30)
                squares = np.square(outputs.states[name] - state).sum(1) / sizes
                errors[name] = overall(squares, typical=self._typical)
        errors[None] = distance(outputs, exact, typical=self._typical)
        return errors

    def _effect(self, outputs: Outputs, exact: Outputs, layers: Collection[str | None], unchanged: Outputs) -> float:
        """Return how far the log-probabilities move if these layers alone make the errors that `outputs` has."""

        def with_error(name: str, state: Floats) -> Floats | None:
            if name not in layers:
                return None
            return state + (outputs.states[name] - exact.states[name])

        changed = self._model.run(self._job.ids, self._gain, self._live, torch.float32, with_error)
        if None in layers:
            error = outputs.log_probabilities - exact.log_probabilities
            changed = changed._replace(log_probabilities=changed.log_probabilities + error)
        return distance(changed, unchanged, typical=self._typical)

    def _share_of_effect(self) -> float:
        live = self._job.live
        if live.base is None:
            return _SHARE_OF_EFFECT / 2
        if not self._gain:
            return 0.0
        return _SHARE_OF_EFFECT * min(distance(live.adapted, live.base, typical=self._typical), 1.0)

    def _first_layer(self, exact: Outputs, standing_out: Collection[str | None]) -> str | None:
        """Return the first layer that stands out, or an earlier one that only one of the two models ran."""
        for ours, theirs in zip([*self._live.states, None], [*exact.states, None], strict=False):
            if ours != theirs or ours in standing_out:
                return theirs or ours
        return None


def _are_alike(outputs: Outputs, name: str, state: Floats) -> bool:
    return name in outputs.states and outputs.states[name].shape == state.shape
