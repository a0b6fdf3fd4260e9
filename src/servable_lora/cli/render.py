"""Reports, for people."""

import functools
import io
import json
import re
import sys
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from servable_lora.artifacts.report import VERDICT_WORDS, AdapterReport, Report, Request
from servable_lora.cli.stage_rows import headline, number_rows, other_findings, stage_rows
from servable_lora.cli.terminal import print_json
from servable_lora.engines import registry
from servable_lora.engines.diagnosis import Diagnosis, KnownError
from servable_lora.engines.rule_book import Entry
from servable_lora.text import count, printable, shell_command, some
from servable_lora.workflows.reporting import CHAT_ROUTE

if TYPE_CHECKING:
    from servable_lora.smoke.host_checks import HostCheck
    from servable_lora.workflows.server_status import Status

_MARKS = {"servable": ("✓", "green"), "unservable": ("✗", "red"), "inconclusive": ("?", "yellow")}
_PLAIN_MARKS = {"✓": "+", "✗": "x"}
_LABELS = {"error": "", "warning": "Warning: ", "note": "Note: "}
_COLOURS = {"error": "red", "warning": "yellow", "note": "dim"}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which is a verdict


def _console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="replace")  # a terminal without UTF-8 still gets its verdict
    return _Console(markup=False, highlight=False, emoji=False, stderr=stderr)


def render(report: Report, *, as_json: bool = False, quiet: bool = False, strict: bool = False) -> None:
    """With `quiet`, only the adapters that have a warning or worse."""
    if as_json:
        print_json(report.to_dict())
        return
    console = _console()
    shown = list(report.adapters)
    if quiet:
        shown = [row for row in shown if any(finding.severity != "note" for finding in row.findings)]
    if len(report.adapters) == 1:
        for adapter in shown:
            _details(console, adapter)
            _not_compared(console, adapter)
    else:
        _several(console, report, shown)
    if report.exit_code(strict=strict) != report.exit_code():
        console.print("With --strict, the warnings make this a failure.", style="red")


def _several(console: Console, report: Report, shown: Sequence[AdapterReport]) -> None:
    if shown:
        _table(console, shown)
    for *others, last in _alike(shown):
        console.print()
        _details(console, last, others)
    lacking = dict.fromkeys(name for adapter in shown for name in _lacking(adapter))
    if lacking:
        console.print(f"\nNot compared: {', '.join(lacking)}.", style="dim", soft_wrap=True)
    if shown:
        console.print()
    verdicts = Counter(VERDICT_WORDS[adapter.verdict] for adapter in report.adapters)
    console.print(", ".join(f"{number} {words}" for words, number in verdicts.items()) + ".")


def render_next_steps(report: Report) -> None:
    """Print the commands that repair the last adapter and serve the last servable one, each on one line for copying."""
    console = _console()
    rows = report.adapters
    is_one_adapter = len(rows) == len({row.engine for row in rows})

    def what(row: AdapterReport) -> str:
        return "it" if is_one_adapter else printable(row.path)

    _repair(console, [row for row in reversed(rows) if row.path == rows[-1].path], what(rows[-1]))
    last_servable = {row.engine: row for row in rows if row.serve}
    for row in last_servable.values():
        assert row.serve is not None
        _command(console, f"Serve {what(row)} with:", row.serve.argv)
        if row.request:
            _request_hint(console, row.request, row.engine)


def _request_hint(console: Console, request: Request, engine: str) -> None:
    """Say how to use the adapter, if a chat request with its name would not do."""
    if request.route != CHAT_ROUTE:
        body = printable(json.dumps(request.body, ensure_ascii=False))
        console.print(f"Send requests to {request.route}, in this form: {body}", soft_wrap=True)
    needs_base_name = registry.launcher_for(registry.newest(engine)).request_model("base", "name") != "name"
    if needs_base_name and ":" in request.body["model"]:
        model = printable(request.body["model"])
        console.print(f'A request must have "model": "{model}". Otherwise the base model answers.', soft_wrap=True)


def render_deployment(report: Report, *, is_rollback: bool = False) -> None:
    console = _console()
    places = [adapter.server for adapter in report.adapters if adapter.server]
    changed = [place.url for place in places if place.changed]
    if report.verdict == "servable":
        what = "is now" if changed else "was already"
        outcome = f"{places[0].name} {what} this adapter on {count(len(places), 'server')}."
    elif is_rollback and all(place.changed and place.path for place in places):
        outcome = f"{places[0].name} is the earlier adapter again, but has not passed the test after the switch."
    elif changed:
        outcome = f"The deployment is not complete. It has changed {', '.join(changed)}."
    else:
        done = "rolled back" if is_rollback else "deployed"
        outcome = f"Nothing was {done}. Every server answers as it did before."
    console.print(f"\n{printable(outcome)}", soft_wrap=True)
    for argv in dict.fromkeys(place.rollback for place in places if place.rollback):
        _command(console, "Undo this with:" if is_rollback else "Go back with:", argv)
    _repair(console, report.adapters)


def _repair(console: Console, rows: Sequence[AdapterReport], what: str = "it") -> None:
    commands = [finding.fix for row in rows for finding in row.findings if finding.fix]
    if commands:
        _command(console, f"Repair {what} with:", commands[0])


def _command(console: Console, heading: str, argv: Sequence[str]) -> None:
    console.print(f"\n{heading}", soft_wrap=True)
    line = shell_command(argv, only_ascii=not console.encoding.startswith("utf"))
    console.print(f"  {line}", style="bold", soft_wrap=True)


def _title(adapter: AdapterReport) -> str:
    place = adapter.server
    if place is None or adapter.path == place.url or adapter.compared_with:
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
    if not console.encoding.startswith("utf"):
        mark = _PLAIN_MARKS.get(mark, mark)
    return Text(mark, colour)


def _engine_name(adapter: AdapterReport) -> str:
    return registry.registration(adapter.engine).name


def _table(console: Console, adapters: Sequence[AdapterReport]) -> None:
    """A row stays one line, for grep. A narrow terminal loses the columns that matter least."""
    has_several_engines = len({adapter.engine for adapter in adapters}) > 1
    headings = {
        "mark": "",
        "adapter": "adapter",
        "step": "step",
        "hash": "hash",
        "verdict": "verdict",
        "engine": "engine" if has_several_engines else _engine_name(adapters[0]),
        "findings": "findings",
    }
    rows = [{column: Text(heading, "bold") for column, heading in headings.items()}]
    rows += [_cells(console, adapter, with_engine_name=has_several_engines) for adapter in adapters]

    widths = {column: max(row[column].cell_len for row in rows) for column in headings}
    if not any(adapter.server and adapter.server.hash for adapter in adapters):
        del widths["hash"]
    least_important = ["step", "findings"]
    if not has_several_engines:
        least_important.insert(0, "engine")
    for column in least_important:
        if console.is_terminal and sum(widths.values()) + 2 * (len(widths) - 1) > console.width:
            del widths[column]

    _print_rows(console, rows, widths)


def _print_rows(console: Console, rows: Sequence[dict[str, Text]], widths: dict[str, int]) -> None:
    for row in rows:
        for column, width in widths.items():
            row[column].align("right" if column == "step" else "left", width)
        line = Text("  ").join(row[column] for column in widths)
        line.rstrip()
        console.print(line, soft_wrap=True)


def _cells(console: Console, adapter: AdapterReport, *, with_engine_name: bool) -> dict[str, Text]:
    mark, colour = _MARKS[adapter.verdict]
    verdict = Text(VERDICT_WORDS[adapter.verdict])
    verdict.stylize(colour)
    server_hash = adapter.server.hash if adapter.server else None
    version = adapter.target
    if with_engine_name:
        version = f"{_engine_name(adapter)} {version}"
    return {
        "mark": _mark(console, mark, colour),
        "adapter": Text(_title(adapter)),
        "step": Text("" if adapter.step is None else str(adapter.step)),
        "hash": Text(server_hash or ""),
        "verdict": verdict,
        "engine": Text(version),
        "findings": Text(", ".join(dict.fromkeys(finding.rule for finding in adapter.findings))),
    }


def _details(console: Console, adapter: AdapterReport, alike: Sequence[AdapterReport] = ()) -> None:
    if adapter.compared_with:
        verdict = printable(headline(adapter))
    else:
        engine = f"{_engine_name(adapter)} {adapter.target}"
        verdict = f"{VERDICT_WORDS[adapter.verdict]} on {engine} ({adapter.evidence} check)"
    mark = _mark(console, *_MARKS[adapter.verdict])
    path = (_title(adapter), "bold")
    console.print(Text.assemble(mark, " ", path, "  ", verdict), soft_wrap=True)
    rows = [(Text(f"  {repair.name}", "green"), f"Repair: {repair.detail}", "") for repair in adapter.repairs]
    rows += stage_rows(adapter)
    for finding in other_findings(adapter):
        label = "Could not check: " if finding.unchecked else _LABELS[finding.severity]
        rows.append((Text(f"  {finding.rule}", _COLOURS[finding.severity]), label + finding.message, finding.remedy))
    smoke = adapter.smoke
    if smoke and smoke.parity and adapter.evidence == "parity" and smoke.outcome == "passed":
        rows.append((Text("  parity", "green"), smoke.parity.in_words(), ""))
    rows += number_rows(adapter)
    if alike:
        rows.append((Text("  also in", "dim"), some(list(map(_title, alike))), ""))
    _hanging(console, rows)


def _not_compared(console: Console, adapter: AdapterReport) -> None:
    lacking = _lacking(adapter)
    if lacking:
        console.print(f"  Not compared: {', '.join(lacking)}.", style="dim", soft_wrap=True)


def _lacking(adapter: AdapterReport) -> tuple[str, ...]:
    if adapter.verdict == "unservable" or adapter.compared_with:
        return ()
    return adapter.checks.not_compared


def render_findings(report: Report) -> None:
    """Print them on standard error, beside a command that may be piped."""
    console = _console(stderr=True)
    for adapter in report.adapters:
        _details(console, adapter)
        _not_compared(console, adapter)
        _repair(console, [adapter])


def render_status(status: "Status") -> None:
    console = _console()
    engine = registry.registration(status.engine or registry.DEFAULT_KEY).name
    console.print(printable(f"{engine} {status.version} at {status.url}, on {status.base_model}"), soft_wrap=True)
    if not status.adapters:
        console.print("It has no adapter.")
        return

    rows = [{column: Text(column, "bold") for column in ("name", "hash", "step", "since", "run")}]
    for served in status.adapters:
        mark = "" if served.is_copy or not served.hash else "*"
        cells = {
            "name": served.name,
            "hash": f"{served.hash or '?'}{mark}",
            "step": "" if served.step is None else str(served.step),
            "since": f"{served.since.astimezone():%Y-%m-%d %H:%M:%S %Z}" if served.since else "",
            "run": served.run or f"? (the server reads {served.path})",
        }
        rows.append({column: Text(printable(text)) for column, text in cells.items()})
    _print_rows(console, rows, {column: max(row[column].cell_len for row in rows) for column in rows[0]})

    if any(served.hash and not served.is_copy for served in status.adapters):
        console.print("* Of what its folder holds now. That may have been saved again since the server read it.")
    if any(served.run is None for served in status.adapters):
        console.print("? Its files were not found. Pass the folder that holds them with --adapters.")


def render_checks(checks: Sequence["HostCheck"]) -> None:
    marks = {"ok": _MARKS["servable"], "warning": ("!", "yellow"), "problem": _MARKS["unservable"]}
    console = _console()
    _hanging(console, [(_mark(console, *marks[c.status]) + f" {c.name}", c.detail, c.remedy) for c in checks])


def render_rule(entry: Entry) -> None:
    paragraphs = (" ".join(paragraph.split()) for paragraph in entry.explanation.split("\n\n"))
    _console().print(Text.assemble((entry.rule.name, "bold"), f" ({entry.rule.label})"), *paragraphs, sep="\n\n")


def render_diagnosis(diagnosis: Diagnosis) -> None:
    console = _console()
    for number, found in enumerate(diagnosis.causes):
        _cause(console, "Also in the log" if number else "Root cause", found)
    for found in diagnosis.possible:
        _cause(console, "Possible cause", found)

    if diagnosis.possible:
        console.print(
            "\nThe log does not show at which step the error came, so the cause is not certain. To tell, run "
            "`servable-lora verify ADAPTER` with the server's version: it finds a fault of the saved adapter. If it "
            "finds none, start the server with LoRA on and no adapter. If that fails too, the adapter is not the cause."
        )
    elif not diagnosis.causes:
        console.print(
            "No known cause shows in this log. `servable-lora verify` checks the adapter, and `doctor` the host."
        )


def _cause(console: Console, heading: str, found: KnownError) -> None:
    console.print(f"{heading}, in the {found.fault}:", style="bold")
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
