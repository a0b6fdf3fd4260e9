"""Where a server has to depart from the base model's config."""

from typing import Any

from servable_lora.artifacts import model_config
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
