"""The rules that hold for every engine, and what is needed to write one."""

from servable_lora.artifacts.findings import MERGE, Conversion, Fix, Remedy
from servable_lora.rules.inputs import CheckInput, Target
from servable_lora.rules.rule import Problem, Problems, Rule, RuleGroup

__all__ = ["MERGE", "CheckInput", "Conversion", "Fix", "Problem", "Problems", "Remedy", "Rule", "RuleGroup", "Target"]
