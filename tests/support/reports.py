"""Reading the reports of `deploy` and `audit`."""

EXPECTED_HERE = ("slow-after-switch", "private-file", "saved-since-start")
"""For the tests' vLLM, for PEFT's own saves, and for any folder that a test has made."""


def rules(report):
    return [[finding.rule for finding in row.findings if finding.rule not in EXPECTED_HERE] for row in report.adapters]
