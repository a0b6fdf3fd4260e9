"""The result of a verification."""

import json
from typing import Any

import msgspec

from servable_lora.artifacts.evidence import EvidenceLevel, Repair, SmokeResult
from servable_lora.artifacts.findings import Finding, Verdict
from servable_lora.artifacts.stages import Stage

VERDICT_WORDS = {"servable": "servable", "unservable": "not servable", "inconclusive": "inconclusive"}


class Serve(msgspec.Struct, frozen=True):
    """The command that serves the adapter."""

    argv: tuple[str, ...]


class Request(msgspec.Struct, frozen=True):
    """A request of the kind for which the verdict holds."""

    route: str
    body: dict[str, Any]


class Checks(msgspec.Struct, frozen=True):
    """What stands behind a verdict. docs/verify.md explains each name."""

    compared: tuple[str, ...] = ()
    not_compared: tuple[str, ...] = ()


class OnServer(msgspec.Struct, frozen=True):
    """Where a row of `deploy` or `audit` is served."""

    url: str
    name: str | None = None
    """The `model` with which a request gets this adapter. None if no request does."""
    path: str | None = None
    """Its folder, as the server sees it."""
    versioned_name: str | None = None
    """The name with the adapter's hash, which always means these weights."""
    changed: bool = False
    """Whether this call has changed what the server offers."""
    rollback: tuple[str, ...] | None = None
    """The command that goes back to what the name meant before."""
    hash: str | None = None
    """Of the adapter's config and weights, as in a versioned name."""


class AdapterReport(msgspec.Struct, frozen=True):
    path: str
    verdict: Verdict
    target: str
    """The version of `engine` that the verdict is for."""
    evidence: EvidenceLevel
    findings: tuple[Finding, ...]
    serve: Serve | None
    """None unless the adapter is servable."""
    step: int | None = None
    smoke: SmokeResult | None = None
    repairs: tuple[Repair, ...] = ()
    engine: str = ""
    checks: Checks = Checks()
    server: OnServer | None = None
    request: Request | None = None
    """None unless the adapter is servable."""
    stages: tuple[Stage, ...] = ()
    """Empty unless it was compared with a server or an export."""
    kept: float | None = None
    """The share of the fine-tune that is left there. `smoke` has its interval, and the other numbers."""
    compared_with: str | None = None
    """The URL or the path that `compare` was given."""


class Report(msgspec.Struct, frozen=True):
    adapters: tuple[AdapterReport, ...]

    @property
    def verdict(self) -> Verdict:
        """The worst of the adapters' verdicts."""
        verdicts = {adapter.verdict for adapter in self.adapters}
        if "unservable" in verdicts:
            return "unservable"
        if verdicts == {"servable"}:
            return "servable"
        return "inconclusive"

    def exit_code(self, *, strict: bool = False) -> int:
        """0 servable, 1 not servable, 3 inconclusive. With `strict`, a warning gives 1."""
        if strict and any(f.severity == "warning" for adapter in self.adapters for f in adapter.findings):
            return 1
        return {"servable": 0, "unservable": 1, "inconclusive": 3}[self.verdict]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        adapters = json.loads(json.dumps(msgspec.to_builtins(self.adapters)))
        return {"schema_version": 1, "verdict": self.verdict, "adapters": adapters}
