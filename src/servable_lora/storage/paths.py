"""Paths as users type them."""

import os
from pathlib import Path

StrPath = str | os.PathLike[str]


def expanded(path: StrPath) -> Path:
    """With `~` replaced by the home folder. `Path.expanduser` would raise on an unknown user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
