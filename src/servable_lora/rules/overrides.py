"""Where a server has to depart from the base model's config."""

from typing import Any, NamedTuple

from servable_lora.artifacts import model_config
from servable_lora.artifacts.evidence import MOSTLY_KEPT
from servable_lora.rules import Check


class OverrideComparison(NamedTuple):
    missing: list[str]
    """The settings of training that the server's overrides do not restore."""
    further: list[str]
    """The settings that they change although training did not."""


def compare_overrides(check: Check, given: dict[str, Any]) -> OverrideComparison:
    base = check.base.settings if check.base else {}
    trained = model_config.settings(check.facts.config_overrides)
    served = model_config.settings(given)
    missing = [name for name, value in trained.items() if served.get(name) != value]
    further = [name for name in served.keys() - trained.keys() if name not in base or served[name] != base[name]]
    return OverrideComparison(missing, further + model_config.unread(given))


def needs_bfloat16(check: Check) -> bool:
    """Whether the adapter overflows in the type that a server would choose by itself."""
    if check.base and check.base.dtype == "bfloat16":
        return False
    return bool(check.adapter.beyond_float16)


def precision_flags(check: Check) -> list[str]:
    """Return the flags for a merged model. Left to itself, a server rounds float32 weights to 16 bits."""
    is_wide = check.base is not None and check.base.dtype == "float32"
    loses_update = any(check.facts.kept_by_dtype.get(dtype, 1) < MOSTLY_KEPT for dtype in ("bfloat16", "float16"))
    if is_wide and loses_update:
        return ["--dtype", "float32"]
    return []
