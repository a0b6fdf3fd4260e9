"""Reading the reports of `deploy` and `audit`."""

from servable_lora import audit, deploy

EXPECTED_HERE = ("slow-after-switch", "private-file", "saved-since-start")
"""For the tests' vLLM, for PEFT's own saves, and for any folder that a test has made."""


def rules(report):
    return [[finding.rule for finding in row.findings if finding.rule not in EXPECTED_HERE] for row in report.adapters]


def assert_switches_and_passes_an_audit(adapter, engine, name, copies):
    (row,) = deploy(adapter, to=engine.url, name=name, copy_to=copies).adapters
    assert row.verdict == "servable", row.findings
    assert row.evidence == "parity", row.findings
    assert engine.adapters()[name] == row.server.path, row.findings
    rows = audit(engine.url).adapters
    assert [(row.verdict, row.evidence) for row in rows] == [("servable", "parity")] * 2, rows
