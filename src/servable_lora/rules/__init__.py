"""Pure functions from an adapter, its base and a target to findings."""

from servable_lora.rules import (
    base,
    experts,
    features,
    files,
    modules,
    old_versions,
    prompt,
    repairs,
    server,
    smoke,
    tensors,
)
from servable_lora.rules.case import Case
from servable_lora.rules.core import Finding, Rule, Verdict, verdict_of
from servable_lora.rules.smoke import evidence_of

__all__ = ["FAMILIES", "RULES", "Case", "Finding", "Rule", "Verdict", "evidence_of", "judge", "verdict_of"]

FAMILIES = {
    "Files": files.rules,
    "Features": features.rules,
    "Tensors": tensors.rules,
    "The base model": base.rules,
    "Modules": modules.rules,
    "Experts": experts.rules,
    "The server": server.rules,
    "Early versions": old_versions.rules,
    "The prompt": prompt.rules,
    "Smoke tests": smoke.rules,
    "Repairs": repairs.rules,
}
RULES = {rule.name: rule for family in FAMILIES.values() for rule in family}


def judge(case: Case) -> list[Finding]:
    """Every finding, the gravest first."""
    rules = [*RULES.values()] if case.adapter.config else [*files.rules, *smoke.rules, *repairs.rules]
    rules = [*rules, RULES["unchecked-flag"]] if case.is_merged else rules
    found = {rule.name: rule.findings(case) for rule in rules}
    found |= {name: [] for name in smoke.settled(case)}
    findings = [each for name in found if not any(map(found.get, RULES[name].unless)) for each in found[name]]
    return sorted(findings, key=_order)


def _order(finding: Finding) -> tuple[bool, ...]:
    severity = finding.severity
    return finding.rule != "repair-refused", severity != "error", not finding.unchecked, severity != "warning"
