"""Running the rules."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from servable_lora.artifacts.findings import Conversion, Finding
from servable_lora.rules import CheckInput, Problem, Rule, Target, smoke_rules

_ORDER = ("error", "unchecked", "warning", "note")


class RuleResult(NamedTuple):
    rule: Rule
    problem: Problem

    @property
    def decides(self) -> bool:
        """Whether it keeps the verdict from being servable."""
        return self.rule.kind in ("error", "unchecked")

    def finding(self, **fixes_to_mention: bool) -> Finding:
        (message, remedy, tensors, effect), kind = self.problem, self.rule.kind
        message = f"{message} {self.rule.effect or effect}" if effect else message
        words = remedy.in_words(**fixes_to_mention)
        severity = "warning" if kind == "unchecked" else kind
        return Finding(self.rule.name, severity, message, tuple(tensors), words, kind == "unchecked")


@functools.lru_cache(maxsize=4)  # the steps of a save or a repair each ask about the same input
def judge(check: CheckInput[Target]) -> Sequence[RuleResult]:
    """Every problem, the most serious first."""
    has_config, has_parity = check.adapter.config is not None, smoke_rules.parity_covers_adapter(check)
    rules = [
        rule
        for group in check.target.rule_groups
        for rule in group
        if (has_config or not rule.needs_config) and not (has_parity and rule.settled_by_parity)
    ]
    found = {rule.name: [RuleResult(rule, problem) for problem in rule.function(check)] for rule in rules}
    results = [each for rule in rules if not any(map(found.get, rule.unless)) for each in found[rule.name]]
    return sorted(results, key=lambda each: _ORDER.index(each.rule.kind))


def errors_of(check: CheckInput[Target]) -> list[RuleResult]:
    return [each for each in judge(check) if each.rule.kind == "error"]


def errors_on_any(check: CheckInput[Target]) -> list[RuleResult]:
    """With those of the second engine."""
    return [error for each in check.on_each() for error in errors_of(each)]


def conversions_for(check: CheckInput[Target]) -> set[Conversion]:
    """The conversions that the first engine's errors ask for."""
    return {conversion for each in errors_of(check) if (conversion := each.problem.remedy.fix.conversion)}
