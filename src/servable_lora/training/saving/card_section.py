"""What the model card says about serving. A card is often published, so it gets no path of this machine."""

import re
from collections.abc import Sequence
from pathlib import Path

from servable_lora.artifacts.manifest import MANIFEST_FILE, Manifest
from servable_lora.artifacts.report import VERDICT_WORDS, AdapterReport
from servable_lora.engines import registry
from servable_lora.text import shell_command

_BASE_MODEL = "BASE_MODEL"
_ABSOLUTE_PATH = re.compile(r"""(^|[="'])(?:~|[A-Za-z]:)?[/\\][^"']*""")
"""One that is a whole word, a flag's value or a text in JSON."""


def card_section(rows: Sequence[AdapterReport], manifest: Manifest) -> list[str]:
    """Return the lines for the card that lies beside this manifest."""
    lines = ["## Serving"]
    for row in rows:
        engine = registry.registration(row.engine).name
        verdict = VERDICT_WORDS[row.verdict]
        lines += ["", f"servable-lora has checked this adapter: it is **{verdict}** on {engine} {row.target}.", ""]
        lines += _evidence(row)

        serve = manifest.engines[row.engine].serve
        if serve:
            lines += _how_to_serve(serve.argv, manifest)
    return [*lines, "", f"`{MANIFEST_FILE}` has the details."]


def _evidence(row: AdapterReport) -> list[str]:
    evidence = f"{row.evidence} check"
    if row.smoke and row.smoke.parity:
        evidence += f", {row.smoke.parity.in_words()}"

    lines = [f"- Evidence: {evidence}"]
    if row.checks.compared:
        lines.append(f"- Compared: {', '.join(row.checks.compared)}")
    if row.checks.not_compared:
        lines.append(f"- Not compared: {', '.join(row.checks.not_compared)}")

    # Their messages may name folders.
    findings = dict.fromkeys(f"`{finding.rule}` ({finding.severity})" for finding in row.findings)
    if findings:
        lines.append(f"- Findings: {', '.join(findings)}")
    return lines


def _how_to_serve(argv: Sequence[str], manifest: Manifest) -> list[str]:
    local_base = None
    if manifest.base and Path(manifest.base.id).is_absolute():
        local_base = manifest.base.id

    words = []
    for word in argv:
        if word == local_base:
            words.append(_BASE_MODEL)
        else:
            words.append(_ABSOLUTE_PATH.sub(r"\1PATH", word))

    introduction = "Run this in the folder that holds this file"
    if _BASE_MODEL in words:
        introduction += f", with the base model's folder as `{_BASE_MODEL}`"
    return ["", f"{introduction}:", "", "```sh", shell_command(words), "```"]
