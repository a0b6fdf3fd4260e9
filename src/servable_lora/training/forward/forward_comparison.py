"""Run the model that the files give, and compare its output with the live model's. This runs in a child process."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import transformers

from servable_lora.artifacts.run_comparisons import ForwardComparison, Result, Stage
from servable_lora.training.forward.job import Job, JobResult
from servable_lora.training.forward.layer_by_layer import Difference, LayerByLayer
from servable_lora.training.forward.outputs import Outputs
from servable_lora.training.forward.stored_weights import StoredWeights, UnreadableWeightsError
from servable_lora.training.forward.streamed_model import StreamedModel, read_config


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

    def difference(overrides: Mapping[str, Any], outputs: Outputs, gain: float) -> Difference:
        return LayerByLayer(StreamedModel(job, weights, overrides), job, outputs, gain).difference()

    # A setting that was changed after the model was built is in its config, but has no effect.
    overrides = job.config_overrides
    found = difference(overrides, live.adapted, live.gain)
    for fewer in _with_fewer(job.config_overrides):
        if found.distance:
            other = difference(fewer, live.adapted, live.gain)
            if not other.differs and other.distance < found.distance:
                overrides = fewer
                found = other

    if not math.isfinite(found.distance + found.rounding):
        return JobResult(
            ForwardComparison("failed", "the model from the files gave values that are not finite", job.step)
        )
    if not found.differs:
        return JobResult(_as_comparison(found, job, "same"), overrides)

    if live.base:
        in_base = difference(overrides, live.base, 0.0)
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


def _as_comparison(found: Difference, job: Job, result: Result, stage: Stage | None = None) -> ForwardComparison:
    return ForwardComparison(
        result,
        step=job.step,
        stage=stage,
        layer=found.layer if found.differs else None,
        distance=float(f"{found.distance:.2g}"),
        rounding=float(f"{found.rounding:.2g}"),
    )
