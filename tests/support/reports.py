"""Reading the reports of `deploy` and `audit`."""

EXPECTED_HERE = ("slow-after-switch", "private-file")
"""The tests' vLLM gets the first after every switch, and PEFT's own saves get the second."""


def rules(report):
    return [[finding.rule for finding in row.findings if finding.rule not in EXPECTED_HERE] for row in report.adapters]
