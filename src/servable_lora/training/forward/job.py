"""What the trainer's process hands to the process that builds the model from its files."""

from pathlib import Path
from typing import Any, NamedTuple

from servable_lora.artifacts.run_comparisons import ForwardComparison
from servable_lora.training.forward.outputs import Outputs


class Quantization(NamedTuple):
    """How bitsandbytes quantized one layer as training loaded it."""

    kind: str
    """`nf4`, `fp4` or `int8`."""
    block_size: int = 0
    is_nested: bool = False
    dtype: str = "float32"
    """The type to which the values were rounded before that."""


class LiveSettings(NamedTuple):
    """How the live model computes, in the ways that may differ from a server without being a fault."""

    model_class: str
    has_experts: bool
    has_fused_experts: bool
    in_16_bits: bool
    has_rounded_buffers: bool
    """DeepSpeed and `model.to()` also round the frequencies of RoPE."""
    is_quantized: bool
    quantized: dict[str, Quantization]
    """The weights that training quantized as it loaded them."""


class LiveOutputs(NamedTuple):
    adapted: Outputs
    gain: float
    """By how much the adapter's update was multiplied for `adapted`, so that it stands out from rounding."""
    base: Outputs | None
    """None if the adapter has changed the base weights, so that it cannot be switched off."""


class Job(NamedTuple):
    base_folder: Path
    adapter_folder: Path
    config_overrides: dict[str, Any]
    settings: LiveSettings
    ids: list[int]
    live: LiveOutputs
    step: int


class JobResult(NamedTuple):
    comparison: ForwardComparison
    config_overrides: dict[str, Any] | None = None
    """Those of the job's overrides with which the files give the live model's output."""
