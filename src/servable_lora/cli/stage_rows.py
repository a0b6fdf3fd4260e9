"""The stages of a comparison, as rows of a report for people. A row is a label and two paragraphs."""

from rich.text import Text

from servable_lora.artifacts.findings import Finding
from servable_lora.artifacts.report import AdapterReport
from servable_lora.artifacts.stages import Agreement, first_difference
from servable_lora.engines import registry
from servable_lora.rules import smoke_rules

Row = tuple[Text, str, str]

_RESULTS = {"same": ("same", "green"), "differs": ("differs", "red"), "not-compared": ("not compared", "dim")}
_SUBJECTS = {
    "text": "the prompt's text",
    "tokens": "the prompt's tokens",
    "base": "the base model",
    "adapter": "the adapter's effect",
    "sampling": "the sampling defaults",
    "stop": "where the answer stops",
}


def headline(adapter: AdapterReport) -> str:
    """Return the verdict of `compare`."""
    from servable_lora.engines.compared.kinds import NAMES  # the other commands should start quickly

    names = NAMES | {engine.key: engine.name for engine in registry.registered()}
    other = str(adapter.compared_with)
    if adapter.server and adapter.server.name:
        software = f"{names[adapter.engine]} {adapter.target}".rstrip()
        other = f"{adapter.server.name} at {other} ({software})"

    first = first_difference(adapter.stages)
    if first:
        return f"and {other} differ, first in {_SUBJECTS[first.name]}"
    if adapter.verdict == "unservable":
        return f"is not servable, so {other} is not known to be the trained model"
    if adapter.verdict == "inconclusive":
        return f"and {other}: inconclusive"
    return f"and {other} are the same"


def stage_rows(adapter: AdapterReport) -> list[Row]:
    if adapter.smoke and adapter.smoke.outcome == "not-run" and _none_was_compared(adapter):
        return []  # a finding gives the reason

    rows = []
    earlier_detail = None
    for stage in adapter.stages:
        words, colour = _RESULTS[stage.result]
        label = Text.assemble(f"  {stage.name:<8}  ", (words, colour))
        is_repeated = stage.detail == earlier_detail and stage.result == "not-compared"
        rows.append((label, "" if is_repeated else stage.detail, stage.remedy))
        earlier_detail = stage.detail
    return rows


def _none_was_compared(adapter: AdapterReport) -> bool:
    return all(stage.result == "not-compared" for stage in adapter.stages)


def other_findings(adapter: AdapterReport) -> list[Finding]:
    """Return the findings that say something that the stages' rows do not."""
    shown = {(stage.detail, stage.remedy) for stage in adapter.stages}
    measured = {rule.name for rule in smoke_rules.rules}
    findings = []
    for finding in adapter.findings:
        if finding.rule not in measured or (finding.message, finding.remedy) not in shown:
            findings.append(finding)
    return findings


def number_rows(adapter: AdapterReport) -> list[Row]:
    smoke = adapter.smoke
    rows: list[Row] = []
    if smoke is None:
        return rows
    if smoke.agreement:
        rounding = "The base model's rounding noise was not measured."
        if smoke.rounding:
            rounding = f"The base model's rounding alone gives {_in_words(smoke.rounding)}."
        distance = f"From the trained model: {_in_words(smoke.agreement)}, in {smoke.agreement.positions} positions."
        rows.append((Text("  next token"), distance, rounding))

    for answers in smoke.answers:
        rows.append((Text("  question", "bold"), _shortened(answers.question), ""))
        for side in ("base", "trained", "served"):
            rows.append((Text(f"    {side}"), _shortened(getattr(answers, side)), ""))
    return rows


def _in_words(agreement: Agreement) -> str:
    return f"a KL divergence of {agreement.kl_divergence:.2g} and {agreement.same_top_token:.0%} the same top token"


def _shortened(text: str) -> str:
    if len(text) > 300:
        return f"{text[:300]}..."
    return text or "(nothing)"
