"""Make LoRA training produce adapters that vLLM really serves."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from servable_lora.api import fix, verify
    from servable_lora.errors import NotServableError, PreflightError, UsageError
    from servable_lora.report import AdapterReport, Report
    from servable_lora.rules import Finding
    from servable_lora.smoke.options import Smoke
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
_HOMES = {
    "api": ("fix", "verify"),
    "errors": ("NotServableError", "PreflightError", "UsageError"),
    "report": ("AdapterReport", "Report"),
    "rules": ("Finding",),
    "smoke.options": ("Smoke",),
    "training.callback": ("ServableLoRA",),
}


def __getattr__(name: str) -> object:
    """Import on first use: the callback needs torch, and the command line must be ready for Ctrl-C at once."""
    if (home := next((home for home, names in _HOMES.items() if name in names), None)) is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    except ModuleNotFoundError as error:
        if name != "ServableLoRA":
            raise
        raise ImportError(
            f"ServableLoRA needs the training libraries, and {error.name} is not installed. "
            "Install servable-lora with its `train` or `trl` extra."
        ) from error


def __dir__() -> list[str]:
    return __all__
