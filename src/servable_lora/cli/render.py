"""Reports, for people."""

import functools
import io
import json
import shlex
import sys
import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from servable_lora.report import VERDICT_WORDS, AdapterReport, Report
from servable_lora.rules import Rule
from servable_lora.text import printable

if TYPE_CHECKING:
    from servable_lora.smoke.doctor import Check
    from servable_lora.smoke.signatures import Signature

_MARKS = {"servable": ("✓", "green"), "unservable": ("✗", "red"), "inconclusive": ("?", "yellow")}
_LABELS = {"error": "", "warning": "Warning: ", "note": "Note: "}
_COLOURS = {"error": "red", "warning": "yellow", "note": "dim"}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which is a verdict


def _console(*, stderr: bool = False) -> Console:
    if isinstance(stream := sys.stderr if stderr else sys.stdout, io.TextIOWrapper):
        stream.reconfigure(errors="replace")  # a terminal without UTF-8 still gets its verdict
    return _Console(markup=False, highlight=False, emoji=False, stderr=stderr)


def render(report: Report, *, as_json: bool = False) -> None:
    if as_json:
        print(json.dumps(report.to_dict(), indent=2), flush=True)
        return
    console = _console()
    adapters = report.adapters
    if len(adapters) == 1:
        _details(console, adapters[0])
    else:
        console.print(_table(adapters))
        # Checkpoints of one run tend to share their findings. Spell each set out once, for the last that has it.
        examples = {tuple(finding.rule for finding in adapter.findings): adapter for adapter in adapters}
        for adapter in examples.values():
            if adapter.findings:
                console.print()
                _details(console, adapter)
        verdicts = Counter(VERDICT_WORDS[adapter.verdict] for adapter in adapters)
        console.print("\n" + ", ".join(f"{number} {words}" for words, number in verdicts.items()) + ".")

    servable = [adapter for adapter in adapters if adapter.serve]
    if servable and (serve := servable[-1].serve):
        what = "it" if len(adapters) == 1 else printable(servable[-1].path)
        console.print(f"\nServe {what} with:", soft_wrap=True)
        console.print(f"  {printable(shlex.join(serve.argv))}", style="bold", soft_wrap=True)


def _table(adapters: Sequence[AdapterReport]) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("")
    table.add_column("adapter", overflow="fold")
    table.add_column("step", justify="right")
    for heading in ("verdict", "vLLM", "findings"):
        table.add_column(heading, overflow="fold")
    for adapter in adapters:
        mark, colour = _MARKS[adapter.verdict]
        table.add_row(
            Text(mark, colour),
            Text(printable(adapter.path)),
            "" if adapter.step is None else str(adapter.step),
            Text(VERDICT_WORDS[adapter.verdict], colour),
            adapter.target,
            ", ".join(dict.fromkeys(finding.rule for finding in adapter.findings)),
        )
    return table


def _details(console: Console, adapter: AdapterReport) -> None:
    mark, colour = _MARKS[adapter.verdict]
    verdict = f"{VERDICT_WORDS[adapter.verdict]} on vLLM {adapter.target} ({adapter.evidence} check)"
    console.print(Text.assemble((mark, colour), " ", (printable(adapter.path), "bold"), "  ", verdict), soft_wrap=True)
    rows = [(Text(f"  {repair.name}", "green"), repair.detail, "") for repair in adapter.repairs]
    for finding in adapter.findings:
        label = "Unchecked: " if finding.unchecked else _LABELS[finding.severity]
        rows.append((Text(f"  {finding.rule}", _COLOURS[finding.severity]), label + finding.message, finding.remedy))
    if (smoke := adapter.smoke) and smoke.parity and adapter.evidence == "parity" and smoke.outcome == "passed":
        rows.append((Text("  parity", "green"), smoke.parity.in_words(), ""))
    _hanging(console, rows)


def render_findings(report: Report) -> None:
    """On standard error, beside a command that may be piped."""
    for adapter in report.adapters:
        _details(_console(stderr=True), adapter)


def render_checks(checks: Sequence["Check"]) -> None:
    marks = {"ok": _MARKS["servable"], "warning": ("!", "yellow"), "problem": _MARKS["unservable"]}
    _hanging(_console(), [(Text.assemble(marks[c.status], f" {c.name}"), c.detail, c.remedy) for c in checks])


def render_rule(rule: Rule) -> None:
    paragraphs = (" ".join(paragraph.split()) for paragraph in rule.explanation.split("\n\n"))
    _console().print(Text.assemble((rule.name, "bold"), f" ({rule.label})"), *paragraphs, sep="\n\n")


def render_causes(causes: Sequence["Signature"]) -> None:
    console = _console()
    if not causes:
        console.print(
            "No known cause shows in this log. `servable-lora verify` checks the adapter, and `doctor` the host."
        )
    for number, found in enumerate(causes):
        console.print(f"{'Also in the log' if number else 'Root cause'}, in the {found.fault}:", style="bold")
        _hanging(console, [(Text(f"  {found.name}", "red"), found.cause, found.remedy)])


def _hanging(console: Console, rows: Sequence[tuple[Text, str, str]]) -> None:
    """Each row is a label and two paragraphs. No word is broken, so that a path or a flag can be copied."""
    indent = max((len(label) for label, *_ in rows), default=0) + 2
    for label, *paragraphs in rows:
        width = max(console.width - indent, 30)
        wrap = functools.partial(textwrap.wrap, width=width, break_long_words=False, break_on_hyphens=False)
        lines = [line for paragraph in paragraphs for line in wrap(printable(paragraph))]
        console.print(
            Text.assemble(label, " " * (indent - len(label)), f"\n{' ' * indent}".join(lines)), soft_wrap=True
        )
