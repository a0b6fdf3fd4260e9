"""Reports, for people."""

import functools
import io
import json
import re
import sys
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from servable_lora.artifacts.report import VERDICT_WORDS, AdapterReport, Report, Request
from servable_lora.engines.diagnosis import KnownError
from servable_lora.rules import Rule
from servable_lora.text import count, printable, shell_command, some
from servable_lora.workflows.example_request import CHAT_ROUTE

if TYPE_CHECKING:
    from servable_lora.smoke.host_checks import Check

_MARKS = {"servable": ("✓", "green"), "unservable": ("✗", "red"), "inconclusive": ("?", "yellow")}
_ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}
_PLAIN_MARKS = {"✓": "+", "✗": "x"}
_LABELS = {"error": "", "warning": "Warning: ", "note": "Note: "}
_COLOURS = {"error": "red", "warning": "yellow", "note": "dim"}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which is a verdict


def _console(*, stderr: bool = False) -> Console:
    if isinstance(stream := sys.stderr if stderr else sys.stdout, io.TextIOWrapper):
        stream.reconfigure(errors="replace")  # a terminal without UTF-8 still gets its verdict
    return _Console(markup=False, highlight=False, emoji=False, stderr=stderr)


def render(report: Report, *, as_json: bool = False, quiet: bool = False, strict: bool = False) -> None:
    """With `quiet`, only the adapters that have a warning or worse."""
    if as_json:
        print(json.dumps(report.to_dict(), indent=2), flush=True)
        return
    console = _console()
    shown = [each for each in report.adapters if not quiet or any(f.severity != "note" for f in each.findings)]
    if len(report.adapters) == 1:
        for adapter in shown:
            _details(console, adapter)
            _not_compared(console, adapter)
    else:
        _table(console, shown)
        for *others, last in _alike(shown):
            console.print()
            _details(console, last, others)
        if lacking := dict.fromkeys(name for adapter in shown for name in _lacking(adapter)):
            console.print(f"\nNot compared: {', '.join(lacking)}.", style="dim", soft_wrap=True)
        verdicts = Counter(VERDICT_WORDS[adapter.verdict] for adapter in report.adapters)
        console.print("\n" * bool(shown) + ", ".join(f"{number} {words}" for words, number in verdicts.items()) + ".")
    if report.exit_code(strict=strict) != report.exit_code():
        console.print("With --strict, the warnings make this a failure.", style="red")


def render_next_steps(report: Report) -> None:
    """The commands that repair the last adapter and serve the last servable one, each on one line for copying."""
    console, rows = _console(), report.adapters
    is_alone, last = len(rows) == len({row.engine for row in rows}), rows[-1]
    _repair(console, [row for row in rows[::-1] if row.path == last.path], "it" if is_alone else printable(last.path))
    for row in {row.engine: row for row in rows if row.serve}.values():
        assert row.serve is not None
        _command(console, f"Serve {'it' if is_alone else printable(row.path)} with:", row.serve.argv)
        if row.request:
            _request_hint(console, row.request, row.engine)


def _request_hint(console: Console, request: Request, engine: str) -> None:
    """Say how to use the adapter, if a chat request with its name would not do."""
    if request.route != CHAT_ROUTE:
        body = printable(json.dumps(request.body, ensure_ascii=False))
        console.print(f"Send requests to {request.route}, in this form: {body}", soft_wrap=True)
    if engine == "sglang" and ":" in request.body["model"]:
        model = printable(request.body["model"])
        console.print(f'A request must have "model": "{model}". Otherwise the base model answers.', soft_wrap=True)


def render_deployment(report: Report) -> None:
    console, places = _console(), [adapter.server for adapter in report.adapters if adapter.server]
    if report.verdict == "servable":
        what = "is now" if any(place.changed for place in places) else "was already"
        outcome = f"{places[0].name} {what} this adapter on {count(len(places), 'server')}."
    elif changed := [place.url for place in places if place.changed]:
        outcome = f"The deployment is not complete. It has changed {', '.join(changed)}."
    else:
        outcome = "Nothing was deployed. Every server answers as it did before."
    console.print(f"\n{printable(outcome)}", soft_wrap=True)
    for argv in dict.fromkeys(place.rollback for place in places if place.rollback):
        _command(console, "Go back with:", argv)
    _repair(console, report.adapters)


def _repair(console: Console, rows: Sequence[AdapterReport], what: str = "it") -> None:
    if argv := next((finding.fix for row in rows for finding in row.findings if finding.fix), None):
        _command(console, f"Repair {what} with:", argv)


def _command(console: Console, heading: str, argv: Sequence[str]) -> None:
    console.print(f"\n{heading}", soft_wrap=True)
    line = shell_command(argv, only_ascii=not console.encoding.startswith("utf"))
    console.print(f"  {line}", style="bold", soft_wrap=True)


def _title(adapter: AdapterReport) -> str:
    if (place := adapter.server) is None or adapter.path == place.url:
        return printable(adapter.path)
    return printable(f"{place.name or adapter.path} at {place.url}")


def _alike(adapters: Iterable[AdapterReport]) -> Iterable[list[AdapterReport]]:
    """Checkpoints of one run tend to share their findings, but for the numbers in them."""
    groups = defaultdict(list)
    for adapter in (adapter for adapter in adapters if adapter.findings):
        gist = ((f.rule, f.remedy if f.tensors else f.message) for f in adapter.findings)
        groups[adapter.engine, re.sub(r"\d+", "", repr(list(gist)))].append(adapter)
    return groups.values()


def _mark(console: Console, mark: str, colour: str) -> Text:
    return Text(mark if console.encoding.startswith("utf") else _PLAIN_MARKS.get(mark, mark), colour)


def _table(console: Console, adapters: Sequence[AdapterReport]) -> None:
    """A row stays one line, for grep. A narrow terminal loses the columns that matter least."""
    names = {_ENGINES[adapter.engine] for adapter in adapters}
    engine = "engine" if len(names) != 1 else next(iter(names))
    rows = [[Text(heading, "bold") for heading in ("", "adapter", "step", "verdict", engine, "findings")]]
    for adapter in adapters:
        mark, colour = _MARKS[adapter.verdict]
        step, rules = adapter.step, ", ".join(dict.fromkeys(finding.rule for finding in adapter.findings))
        cells = [_title(adapter), "" if step is None else str(step), VERDICT_WORDS[adapter.verdict]]
        version = f"{_ENGINES[adapter.engine]} " * (len(names) > 1) + adapter.target
        rows.append([_mark(console, mark, colour), *map(Text, [*cells, version, rules])])
        rows[-1][3].stylize(colour)
    widths = {column: max(row[column].cell_len for row in rows) for column in range(6)}
    for column in (2, 5) if len(names) > 1 else (4, 2, 5):
        if console.is_terminal and sum(widths.values()) + 2 * len(widths) - 2 > console.width:
            del widths[column]
    for row in rows if adapters else ():
        for column, width in widths.items():
            row[column].align("right" if column == 2 else "left", width)
        line = Text("  ").join(row[column] for column in widths)
        line.rstrip()
        console.print(line, soft_wrap=True)


def _details(console: Console, adapter: AdapterReport, alike: Sequence[AdapterReport] = ()) -> None:
    verdict = (
        f"{VERDICT_WORDS[adapter.verdict]} on {_ENGINES[adapter.engine]} {adapter.target} ({adapter.evidence} check)"
    )
    mark, path = _mark(console, *_MARKS[adapter.verdict]), (_title(adapter), "bold")
    console.print(Text.assemble(mark, " ", path, "  ", verdict), soft_wrap=True)
    rows = [(Text(f"  {repair.name}", "green"), f"Repair: {repair.detail}", "") for repair in adapter.repairs]
    for finding in adapter.findings:
        label = "Could not check: " if finding.unchecked else _LABELS[finding.severity]
        rows.append((Text(f"  {finding.rule}", _COLOURS[finding.severity]), label + finding.message, finding.remedy))
    if (smoke := adapter.smoke) and smoke.parity and adapter.evidence == "parity" and smoke.outcome == "passed":
        rows.append((Text("  parity", "green"), smoke.parity.in_words(), ""))
    if alike:
        rows.append((Text("  also in", "dim"), some(list(map(_title, alike))), ""))
    _hanging(console, rows)


def _not_compared(console: Console, adapter: AdapterReport) -> None:
    if lacking := _lacking(adapter):
        console.print(f"  Not compared: {', '.join(lacking)}.", style="dim", soft_wrap=True)


def _lacking(adapter: AdapterReport) -> tuple[str, ...]:
    return () if adapter.verdict == "unservable" else adapter.checks.not_compared


def render_findings(report: Report) -> None:
    """On standard error, beside a command that may be piped."""
    for adapter in report.adapters:
        _details(console := _console(stderr=True), adapter)
        _not_compared(console, adapter)
        _repair(console, [adapter])


def render_checks(checks: Sequence["Check"]) -> None:
    marks = {"ok": _MARKS["servable"], "warning": ("!", "yellow"), "problem": _MARKS["unservable"]}
    console = _console()
    _hanging(console, [(_mark(console, *marks[c.status]) + f" {c.name}", c.detail, c.remedy) for c in checks])


def render_rule(by_engine: Mapping[str, Rule]) -> None:
    alike = len({rule.function for rule in by_engine.values()}) == 1
    for number, (engine, rule) in enumerate(list(by_engine.items())[: 1 if alike else None]):
        paragraphs = (" ".join(paragraph.split()) for paragraph in rule.explanation.split("\n\n"))
        label = f" ({rule.label}){'' if alike else f' on {engine}'}"
        _console().print(Text.assemble("\n" * number, (rule.name, "bold"), label), *paragraphs, sep="\n\n")


def render_causes(causes: Sequence[KnownError]) -> None:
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
    stacked = console.width - indent < 40
    margin = "\n" + " " * (4 if stacked else indent)
    width = max(console.width - len(margin), 20)
    wrap = functools.partial(textwrap.wrap, width=width, break_long_words=False, break_on_hyphens=False)
    for label, *paragraphs in rows:
        lines = [line for paragraph in paragraphs for line in wrap(printable(paragraph))]
        gap = margin if stacked else " " * (indent - len(label))
        console.print(Text.assemble(label, gap, margin.join(lines)), soft_wrap=True)
