"""A release's record on disk: JSON with one line for each architecture, so that a change is easy to review."""

import json
from pathlib import Path
from typing import Any


def read(file: Path) -> dict[str, Any]:
    return json.loads(file.read_text()) if file.exists() else {"architectures": {}}


def write(file: Path, quantizations: list[str], architectures: dict[str, Any]) -> None:
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(known)}" for name, known in sorted(architectures.items()))
    file.write_text(f'{{"quantizations": {json.dumps(quantizations)},\n"architectures": {{\n{lines}\n}}}}\n')
