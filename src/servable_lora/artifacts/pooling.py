"""How sentence-transformers makes one vector of a text: `modules.json`, and the config of its pooling step."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec

from servable_lora.errors import ReadError
from servable_lora.formats.small_files import read_object, read_small, refuse_large_json

FILES = ("modules.json", "1_Pooling/config.json", "sentence_bert_config.json")

PoolingType = Literal["LAST", "MEAN", "CLS"]
_TYPES: dict[str, PoolingType] = {
    **dict.fromkeys(["lasttoken"], "LAST"),
    **dict.fromkeys(["mean", "mean_tokens"], "MEAN"),
    **dict.fromkeys(["cls", "cls_token"], "CLS"),
}


class Pooling(msgspec.Struct, frozen=True):
    """How an embedding model makes one vector of a text."""

    type: PoolingType | None
    normalized: bool = False
    as_chat: bool = False
    """Whether it first puts the text into the chat template, as a message of the user."""
    unknown: tuple[str, ...] = ()
    """The steps and settings that a server is not known to follow."""


class _Step(msgspec.Struct):
    type: str


def read_pooling(folder: Path) -> Pooling | None:
    steps, config, network = (folder / name for name in FILES)
    if not steps.is_file():
        return None
    try:
        refuse_large_json(raw := read_small(steps), steps.name)
        classes = [step.type.rpartition(".")[2] for step in msgspec.convert(json.loads(raw), list[_Step])]
        pooler, transformer = (read_object(path) if path.exists() else {} for path in (config, network))
    except ReadError as error:
        return Pooling(None, unknown=(f"a damaged file: {error}",))
    except (ValueError, RecursionError, msgspec.ValidationError):
        return Pooling(None, unknown=(f"a {steps.name} that is not a JSON list of steps",))
    return pooling_of(classes, pooler, transformer.get("modality_config"))


def pooling_of(classes: Sequence[str], config: Mapping[str, Any], modalities: object) -> Pooling | None:
    """`classes` name the model's steps. With nothing after the transformer it is no embedding model."""
    if set(classes) <= {"Transformer"}:
        return None
    named = config.get("pooling_mode") or []  # older versions have a switch for each
    modes = [str(mode) for mode in (named if isinstance(named, list | tuple) else [named])]
    modes += [
        key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_") and config[key] is True
    ]
    found = _TYPES.get(modes[0]) if len(modes) == 1 else None
    unknown = [f"a {name} step" for name in classes if name not in ("Transformer", "Pooling", "Normalize")]
    unknown += [f"the pooling mode {' and '.join(modes) or 'of a missing config'}"] * (found is None)
    unknown += ["include_prompt=False"] * (config.get("include_prompt") is False)
    return Pooling(
        found, "Normalize" in classes, isinstance(modalities, dict) and "message" in modalities, tuple(unknown)
    )
