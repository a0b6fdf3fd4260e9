"""An audit's report in Prometheus' text format, for node_exporter's textfile collector."""

import collections
import os
from pathlib import Path

from servable_lora.artifacts.report import VERDICT_WORDS, Report
from servable_lora.errors import UsageError
from servable_lora.storage.paths import expanded
from servable_lora.text import printable

_PLACE = ("url", "model")


def check_destination(file: str) -> Path:
    """Refuse what cannot work before the server has computed anything."""
    try:
        import prometheus_client  # noqa: F401
    except ImportError:
        raise UsageError(
            "--prometheus needs prometheus_client. Install servable-lora with its `prometheus` extra."
        ) from None

    path = expanded(file)
    is_other_than_a_file = os.path.exists(path) and not path.is_file()  # noqa: PTH110
    if is_other_than_a_file or not os.access(path.parent, os.W_OK):
        raise UsageError(f"{file} cannot be written. Give --prometheus a file in a folder that you may write to.")
    return path


def write(report: Report, path: Path) -> None:
    """Replace the file all at once. A server that did not answer has one series, with an empty `model`."""
    from prometheus_client import CollectorRegistry, Gauge, write_to_textfile

    registry = CollectorRegistry()

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"servable_lora_{name}", meaning, labels, registry=registry)

    verdicts = gauge("verdict", "1 for the adapter's verdict, and 0 for the others.", *_PLACE, "verdict")
    info = gauge("adapter_info", "What the name serves. Always 1.", *_PLACE, "hash", "step", "evidence")
    kept = gauge("kept_ratio", "The share of the fine-tune that the server keeps.", *_PLACE)
    findings = gauge("findings", "The number of findings of each rule.", *_PLACE, "rule", "severity")
    times = gauge("audit_timestamp_seconds", "When the audit ended.", "url")

    for row in report.adapters:
        assert row.server is not None
        url = printable(row.server.url)
        model = printable(row.server.name or "")
        times.labels(url).set_to_current_time()
        for verdict in VERDICT_WORDS:
            verdicts.labels(url, model, verdict).set(verdict == row.verdict)
        if row.server.hash:
            step = "" if row.step is None else row.step
            info.labels(url, model, row.server.hash, step, row.evidence).set(1)
        if row.kept is not None:
            kept.labels(url, model).set(row.kept)
        counts = collections.Counter((finding.rule, finding.severity) for finding in row.findings)
        for (rule, severity), number in counts.items():
            findings.labels(url, model, rule, severity).set(number)

    write_to_textfile(str(path), registry)
