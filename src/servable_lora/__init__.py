"""Make LoRA training produce adapters that vLLM really serves."""

from typing import TYPE_CHECKING

from servable_lora.api import fix, verify
from servable_lora.errors import NotServableError, PreflightError, UsageError
from servable_lora.report import AdapterReport, Report
from servable_lora.rules import Finding
from servable_lora.smoke.options import Smoke

if TYPE_CHECKING:
    from servable_lora.training.callback import ServableLoRA

__all__ = [
    "AdapterReport",
    "Finding",
    "NotServableError",
    "PreflightError",
    "Report",
    "ServableLoRA",
    "Smoke",
    "UsageError",
    "fix",
    "verify",
]


def __getattr__(name: str) -> object:
    """Import the callback on first use: it needs torch and transformers, and `verify` must not."""
    if name != "ServableLoRA":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from servable_lora.training.callback import ServableLoRA
    except ModuleNotFoundError as error:
        raise ImportError(
            f"ServableLoRA needs the training libraries, and {error.name} is not installed. "
            "Install servable-lora with its `train` or `trl` extra."
        ) from error
    return ServableLoRA
