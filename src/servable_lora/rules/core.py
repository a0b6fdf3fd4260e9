"""What a rule is."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec

from servable_lora.rules.case import Case

Severity = Literal["error", "warning", "note"]
Verdict = Literal["servable", "unservable", "inconclusive"]
Kind = Literal["error", "unchecked", "warning", "note"]


class Finding(msgspec.Struct, frozen=True):
    rule: str
    severity: Severity
    message: str
    tensors: tuple[str, ...]
    remedy: str
    unchecked: bool = False
    """Something could not be checked, so the verdict is at best inconclusive."""


class Problem(NamedTuple):
    message: str
    remedy: str
    tensors: Sequence[str] = ()


Check = Callable[[Case], Iterable[Problem]]


@dataclass(frozen=True)
class Rule:
    name: str
    kind: Kind
    check: Check
    unless: Sequence[str]
    """Rules that name the cause of what this one finds. Where one of them fires, this one keeps quiet."""
    irreparable: bool
    """No flag and no exact repair helps, so preflight stops the run."""

    @property
    def explanation(self) -> str:
        return inspect.getdoc(self.check) or ""

    @property
    def label(self) -> str:
        return f"{self.kind}, stops preflight" if self.irreparable else self.kind

    def findings(self, case: Case) -> list[Finding]:
        severity: Severity = "warning" if self.kind == "unchecked" else self.kind
        return [
            Finding(self.name, severity, found.message, tuple(found.tensors), found.remedy, self.kind == "unchecked")
            for found in self.check(case)
        ]


class Family(list[Rule]):
    """Related rules."""

    def rule(self, kind: Kind, *, unless: Sequence[str] = (), irreparable: bool = False) -> Callable[[Check], Check]:
        """Add a rule. The function's name is the rule's name, and its docstring goes into the docs."""

        def add(check: Check) -> Check:
            self.append(Rule(check.__name__.replace("_", "-"), kind, check, unless, irreparable))
            return check

        return add


def verdict_of(findings: Sequence[Finding]) -> Verdict:
    if any(finding.severity == "error" for finding in findings):
        return "unservable"
    return "inconclusive" if any(finding.unchecked for finding in findings) else "servable"
