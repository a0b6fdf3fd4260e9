"""The rules that hold for every engine, and what is needed to write one. Start at `check.judge`."""

from servable_lora.artifacts.findings import MERGE, Conversion, Fix, Remedy
from servable_lora.rules.check import Check, CheckOn
from servable_lora.rules.engine_model import EngineModel
from servable_lora.rules.rule import Problem, Problems, Rule, RuleGroup, Topic

__all__ = [
    "MERGE",
    "Check",
    "CheckOn",
    "Conversion",
    "EngineModel",
    "Fix",
    "Problem",
    "Problems",
    "Remedy",
    "Rule",
    "RuleGroup",
    "Topic",
]
