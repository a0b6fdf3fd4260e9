"""The arguments of `fix` that say how to repair."""

import dataclasses
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class RepairOptions:
    merge: bool = False
    shards: Path | None = None
    config: Path | None = None
    initial_adapter: Path | None = None
    stack: tuple[str, ...] = ()
    dtype: str | None = None
