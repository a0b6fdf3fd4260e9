"""Reports, for people."""

import io
import shlex
import sys
import textwrap
from collections import Counter
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from servable_lora.report import VERDICT_WORDS, AdapterReport, Report
from servable_lora.text import printable

_MARKS = {"servable": ("✓", "green"), "unservable": ("✗", "red"), "inconclusive": ("?", "yellow")}
_LABELS = {"error": "", "warning": "Warning: ", "note": "Note: "}
_COLOURS = {"error": "red", "warning": "yellow", "note": "dim"}


def render(report: Report) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal without UTF-8 still gets its verdict
    console = Console(markup=False, highlight=False, emoji=False)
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
    indent = max((len(finding.rule) for finding in adapter.findings), default=0) + 4
    for finding in adapter.findings:
        label = "Unchecked: " if finding.unchecked else _LABELS[finding.severity]
        first, *rest = (
            line
            for paragraph in (label + finding.message, finding.remedy)
            for line in textwrap.wrap(
                printable(paragraph), max(console.width - indent, 30), break_long_words=False, break_on_hyphens=False
            )
        )
        rule = Text(f"  {finding.rule}".ljust(indent), _COLOURS[finding.severity])
        console.print(Text.assemble(rule, first, *(f"\n{' ' * indent}{line}" for line in rest)), soft_wrap=True)
