"""Make LoRA training produce adapters that vLLM and SGLang really serve."""

import importlib

TYPE_CHECKING = False  # importing `typing` would take longer than all the rest
if TYPE_CHECKING:
    from servable_lora.artifacts.findings import Finding
    from servable_lora.artifacts.report import AdapterReport, Report
    from servable_lora.errors import NotServableError, PreflightError, UsageError
    from servable_lora.smoke.settings import Smoke
    from servable_lora.training.arguments import Deployment
    from servable_lora.training.callback import ServableLoRA
    from servable_lora.training.loop import save
    from servable_lora.workflows.auditing import audit
    from servable_lora.workflows.comparing import compare
    from servable_lora.workflows.deploying import deploy
    from servable_lora.workflows.fixing import fix
    from servable_lora.workflows.rolling_back import rollback
    from servable_lora.workflows.server_status import status
    from servable_lora.workflows.verification import verify

__all__ = [
    "AdapterReport",
    "Deployment",
    "Finding",
    "NotServableError",
    "PreflightError",
    "Report",
    "ServableLoRA",
    "Smoke",
    "UsageError",
    "audit",
    "compare",
    "deploy",
    "fix",
    "rollback",
    "save",
    "status",
    "verify",
]
_MODULE_OF = {
    "AdapterReport": "artifacts.report",
    "Deployment": "training.arguments",
    "Finding": "artifacts.findings",
    "NotServableError": "errors",
    "PreflightError": "errors",
    "Report": "artifacts.report",
    "ServableLoRA": "training.callback",
    "Smoke": "smoke.settings",
    "UsageError": "errors",
    "audit": "workflows.auditing",
    "compare": "workflows.comparing",
    "deploy": "workflows.deploying",
    "fix": "workflows.fixing",
    "rollback": "workflows.rolling_back",
    "save": "training.loop",
    "status": "workflows.server_status",
    "verify": "workflows.verification",
    # Not in `__all__`, since each imports its framework.
    "AxolotlPlugin": "training.integrations.axolotl",
    "register_with_swift": "training.integrations.swift",
}


def __getattr__(name: str) -> object:
    """Import on first use: the callback needs torch, and the command line must be ready for Ctrl-C at once."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    except ModuleNotFoundError as error:
        if name not in ("ServableLoRA", "save"):
            raise
        raise ImportError(
            f"{name} needs the training libraries, and {error.name} is not installed. "
            "Install servable-lora with its `train` or `trl` extra."
        ) from error


def __dir__() -> list[str]:
    return __all__
