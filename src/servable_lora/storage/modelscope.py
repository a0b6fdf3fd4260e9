"""ModelScope's cache. Nothing is downloaded from ModelScope."""

import os
import re
from pathlib import Path

from servable_lora.storage import hub
from servable_lora.storage.paths import expanded

_DOT = "___"
"""Up to version 1.37, ModelScope writes this for each dot in the name of a model's folder."""
_PATH_IN_A_CACHE = re.compile(
    r"modelscope/(?:hub/)?(?:models/)?(?P<owner>[\w.-]+?)(?:/|--)(?P<name>[\w.-]+)(?:/snapshots/master)?/?$"
)


def with_dots(name: str) -> str:
    return name.replace(_DOT, ".")


def cached(model: str) -> Path | None:
    """Return the model's folder in this machine's cache. `model` is its id, or its path in another machine's cache."""
    elsewhere = _PATH_IN_A_CACHE.search(model.replace("\\", "/"))
    if elsewhere:
        model = f"{elsewhere['owner']}/{with_dots(elsewhere['name'])}"
    if not hub.is_id(model) or "/" not in model:
        return None

    owner, name = model.split("/")
    cache = expanded(os.environ.get("MODELSCOPE_CACHE") or "~/.cache/modelscope").absolute()
    folders = [cache / inner / owner / name.replace(".", _DOT) for inner in ("models", "hub/models", "hub")]
    folders.append(cache / "models" / f"{owner}--{name}" / "snapshots" / "master")
    for folder in folders:
        if os.path.isfile(folder / "config.json"):  # noqa: PTH113
            return folder
    return None
