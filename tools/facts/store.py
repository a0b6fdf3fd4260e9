"""A release's record on disk: JSON with one line for each architecture, so that a change is easy to review."""

import json
from pathlib import Path
from typing import Any


def read(file: Path) -> dict[str, Any]:
    return json.loads(file.read_text()) if file.exists() else {"architectures": {}}


def write(file: Path, architectures: dict[str, Any], **others: Any) -> None:
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(known)}" for name, known in sorted(architectures.items()))
    first = "".join(f"{json.dumps(name)}: {json.dumps(value)},\n" for name, value in others.items())
    file.write_text(f'{{{first}"architectures": {{\n{lines}\n}}}}\n')
