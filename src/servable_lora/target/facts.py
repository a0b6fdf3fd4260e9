"""What each vLLM version does on each architecture. `tools/vllm_facts.py` records the files in `facts/`."""

import re
from functools import cache, lru_cache
from pathlib import Path
from typing import Literal

import msgspec
from packaging.version import Version

from servable_lora.model import keys

_FOLDER = Path(__file__).parent / "facts"

KNOWN_VERSIONS = sorted(Version(f"{path.stem}.0") for path in _FOLDER.glob("*.json"))

Fate = Literal["applied", "embedding", "tower", "ignored", "rejected"]
"""What vLLM does with LoRA on a layer. Whether it applies `embedding` and `tower` LoRA depends on its flags."""


class Layout(msgspec.Struct, frozen=True, eq=False):
    """An architecture's layers, as vLLM names them."""

    renames: list[tuple[str, str, int]]
    modules: dict[Fate, list[str]]
    text_prefix: str | None = None
    """Where a multimodal model keeps its language model, in versions that look there for text-only names."""

    @lru_cache(maxsize=1 << 14)  # noqa: B019 - layouts live as long as the process
    def served_name(self, module: str) -> str:
        """The layer that vLLM takes a name from an adapter or a checkpoint to mean, whether or not it exists."""
        key = f"{module}.lora_A.weight"
        for pattern, replacement, count in self.renames:
            key = re.sub(pattern, replacement, key, count=count)
        name = key.removesuffix(".lora_A.weight")
        if self.text_prefix is None:
            return name
        # vllm/lora/model_manager.py, `_get_text_lora_names` (from 0.33)
        candidates = (name, self.text_prefix + name, self.text_prefix + name.removeprefix("model."))
        return next((candidate for candidate in candidates if self.fate(candidate)), name)

    def fate(self, served_name: str) -> Fate | None:
        name = keys.any_layer(served_name)
        return next((fate for fate, names in self.modules.items() if name in names), None)


class Architecture(msgspec.Struct, frozen=True):
    lora: bool
    layout: Layout | None = None
    """None where the model could not be built."""


def nearest_known(version: Version) -> Version | None:
    """The newest recorded version whose minor release is not later than `version`'s."""
    return next((known for known in reversed(KNOWN_VERSIONS) if known.release[:2] <= version.release[:2]), None)


@cache
def architecture(known: Version, name: str) -> Architecture | None:
    raw = _architectures(known).get(name)
    return None if raw is None else msgspec.json.decode(raw, type=Architecture)


@cache
def _architectures(known: Version) -> dict[str, msgspec.Raw]:
    content = (_FOLDER / f"{known.major}.{known.minor}.json").read_bytes()
    return msgspec.json.decode(content, type=dict[str, msgspec.Raw])
