"""Where a server has to depart from the base model's config."""

from typing import Any

from servable_lora.artifacts import model_config
from servable_lora.artifacts.evidence import MOSTLY_KEPT
from servable_lora.rules import CheckInput, Target


def compare_overrides(check: CheckInput[Target], given: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The settings of training that the given overrides do not restore, and those that they change further."""
    base, trained = check.base.settings if check.base else {}, model_config.settings(check.config_overrides)
    served = model_config.settings(given)
    missing = [name for name, value in trained.items() if served.get(name) != value]
    others = [name for name in served.keys() - trained.keys() if name not in base or served[name] != base[name]]
    return missing, others + model_config.unread(given)


def needs_bfloat16(check: CheckInput[Target]) -> bool:
    return bool(check.adapter.beyond_float16) and not (check.base and check.base.dtype == "bfloat16")


def precision_flags(check: CheckInput[Target]) -> list[str]:
    """For a merged model. Left to itself, a server rounds float32 weights to 16 bits."""
    is_wide = check.base is not None and check.base.dtype == "float32"
    loses_update = any(check.kept_by_dtype.get(dtype, 1) < MOSTLY_KEPT for dtype in ("bfloat16", "float16"))
    return ["--dtype", "float32"] if is_wide and loses_update else []
