"""Run the model that the files give, and compare its output with the live model's. This runs in a child process."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from servable_lora.artifacts.run_comparisons import ForwardComparison, Result, Stage
from servable_lora.training.forward.job import Job, JobResult
from servable_lora.training.forward.outputs import Floats, Outputs, distance
from servable_lora.training.forward.stored_weights import StoredWeights, UnreadableWeightsError
from servable_lora.training.forward.streamed_model import StreamedModel, read_config

_EXACT = 1e-3
"""A distance up to this passes without measuring the rounding. Kernels in float32 stay well below it."""
_ROUNDINGS_IN_16_BITS = 2.5
_ROUNDINGS_IN_32_BITS = 0.5
"""How many times bfloat16's own rounding the live model may be away, by the type in which it computes."""
_SHARE_OF_EFFECT = 0.02


class _Difference(NamedTuple):
    distance: float
    rounding: float = 0.0
    differs: bool = False
    layer: str | None = None


def compare_with_files(job: Job) -> JobResult:
    try:
        return _compare(job)
    except UnreadableWeightsError as error:
        return JobResult(ForwardComparison("not-compared", str(error), job.step))


def _compare(job: Job) -> JobResult:
    model_class = getattr(transformers, job.settings.model_class)
    fuses_experts = job.settings.has_fused_experts
    weights = StoredWeights(job.base_folder, model_class, read_config(job), fuses_experts=fuses_experts)
    live = job.live

    # A setting that was changed after the model was built is in its config, but has no effect.
    overrides = job.config_overrides
    found = _difference(StreamedModel(job, weights, overrides), job, live.adapted, live.gain)
    for fewer in _with_fewer(job.config_overrides):
        if found.distance > _EXACT:
            other = _difference(StreamedModel(job, weights, fewer), job, live.adapted, live.gain)
            if not other.differs and (found.differs or 2 * other.distance < found.distance):
                overrides = fewer
                found = other

    if not math.isfinite(found.distance + found.rounding):
        return JobResult(
            ForwardComparison("failed", "the model from the files gave values that are not finite", job.step)
        )
    if not found.differs:
        return JobResult(_as_comparison(found, job, "same"), overrides)

    if live.base:
        in_base = _difference(StreamedModel(job, weights, overrides), job, live.base, 0.0)
        if in_base.differs:
            return JobResult(_as_comparison(in_base, job, "differs", stage="base"))
    return JobResult(_as_comparison(found, job, "differs", stage="adapter"))


def _with_fewer(overrides: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield no overrides at all, and then the overrides without each one of them."""
    if not overrides:
        return
    yield {}

    settings = overrides.get("text_config", overrides)
    if len(settings) > 1:
        for left_out in settings:
            others = {name: value for name, value in settings.items() if name != left_out}
            yield {"text_config": others} if "text_config" in overrides else others


def _difference(model: StreamedModel, job: Job, live: Outputs, gain: float) -> _Difference:
    exact = model.run(job.ids, gain, live, torch.float32)
    if distance(live, exact) <= _EXACT:
        return _Difference(distance(live, exact))

    rounded = model.run(job.ids, gain, live, torch.bfloat16)
    has_experts = job.settings.has_experts
    apart = distance(live, exact, typical=has_experts)
    rounding = distance(rounded, exact, typical=has_experts)
    roundings = _ROUNDINGS_IN_16_BITS if job.settings.in_16_bits else _ROUNDINGS_IN_32_BITS

    limit = roundings * rounding
    if gain and job.live.base:
        limit += _SHARE_OF_EFFECT * distance(job.live.adapted, job.live.base, typical=has_experts)
    if not apart > limit:
        return _Difference(apart, rounding)
    return _Difference(apart, rounding, differs=True, layer=_first_layer(live, exact, rounded, roundings))


def _first_layer(live: Outputs, exact: Outputs, rounded: Outputs, roundings: float) -> str | None:
    """Return the first layer whose output differs by more than rounding, or that only one of the two models ran."""
    for ours, theirs in zip([*live.states, None], [*exact.states, None], strict=False):
        if ours != theirs:
            return theirs or ours
        if ours is None:
            break
        state = exact.states[ours]
        noise = max(_relative_distance(rounded.states[ours], state), 2.0**-9)
        if _relative_distance(live.states[ours], state) > roundings * noise:
            return ours
    return None


def _relative_distance(state: Floats, exact: Floats) -> float:
    if state.shape != exact.shape:
        return math.inf
    return float(np.linalg.norm(state - exact) / max(float(np.linalg.norm(exact)), 1e-30))


def _as_comparison(found: _Difference, job: Job, result: Result, stage: Stage | None = None) -> ForwardComparison:
    return ForwardComparison(
        result,
        step=job.step,
        stage=stage,
        layer=found.layer,
        distance=float(f"{found.distance:.2g}"),
        rounding=float(f"{found.rounding:.2g}"),
    )
