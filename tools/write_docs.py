"""Write the docs that come from the source: python tools/write_docs.py [FOLDER]"""

import json
import sys
from pathlib import Path

from servable_lora.artifacts.manifest import json_schema
from servable_lora.engines.choice import all_engines

INTRODUCTION = """\
# Rules

<!-- Written by `make docs` from the rules in the source. -->

An **error** makes an adapter not servable. An **unchecked** rule makes the verdict inconclusive: its findings have
the severity `warning` and `"unchecked": true`. A **warning** changes only the exit status under `--strict`. Errors
marked **stops preflight** have no remedy by a flag or an exact repair. Rule names are stable.

Where vLLM and SGLang each have a rule of one name, it is listed twice.
"""


def rule_reference() -> str:
    parts = [INTRODUCTION]
    groups = [group for engine in all_engines() for group in engine.rule_groups]
    for rules in (group for group in groups if group is next(each for each in groups if each.title == group.title)):
        parts.append(f"## {rules.title}\n")
        for rule in rules:
            parts.append(f"### `{rule.name}`\n\n*{rule.label}.* {rule.explanation}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "docs")
    (folder / "rules.md").write_text(rule_reference())
    (folder / "manifest.schema.json").write_text(json.dumps(json_schema(), indent=2) + "\n")
