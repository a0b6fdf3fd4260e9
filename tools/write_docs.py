"""Write the docs that come from the source: python tools/write_docs.py [FOLDER]"""

import itertools
import json
import sys
from pathlib import Path

from servable_lora.artifacts.manifest import json_schema
from servable_lora.engines import rule_book

INTRODUCTION = """\
# Rules

<!-- Written by `make docs` from the rules in the source. -->

An **error** makes an adapter not servable. An **unchecked** rule makes the verdict inconclusive: its findings have
the severity `warning` and `"unchecked": true`. A **warning** changes only the exit status under `--strict`. Errors
marked **stops preflight** have no remedy by a flag or an exact repair. Rule names are stable.

A rule holds for both engines, unless the title of its section names one.
"""


def rule_reference() -> str:
    parts = [INTRODUCTION]
    for section, entries in itertools.groupby(rule_book.reference().values(), key=lambda entry: entry.section):
        parts.append(f"## {section}\n")
        for entry in entries:
            parts.append(f"### `{entry.rule.name}`\n\n*{entry.rule.label}.* {entry.explanation}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "docs")
    (folder / "rules.md").write_text(rule_reference())
    (folder / "manifest.schema.json").write_text(json.dumps(json_schema(), indent=2) + "\n")
