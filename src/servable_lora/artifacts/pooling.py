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
    "lasttoken": "LAST",
    "mean": "MEAN",
    "mean_tokens": "MEAN",
    "cls": "CLS",
    "cls_token": "CLS",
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
    steps_file, pooler_file, transformer_file = (folder / name for name in FILES)
    if not steps_file.is_file():
        return None

    try:
        raw = read_small(steps_file)
        refuse_large_json(raw, steps_file.name)
        steps = msgspec.convert(json.loads(raw), list[_Step])
        pooler = _read_if_present(pooler_file)
        transformer = _read_if_present(transformer_file)
    except ReadError as error:
        return Pooling(None, unknown=(f"a damaged file: {error}",))
    except (ValueError, RecursionError, msgspec.ValidationError):
        return Pooling(None, unknown=(f"a {steps_file.name} that is not a JSON list of steps",))

    classes = [step.type.rpartition(".")[2] for step in steps]
    return pooling_of(classes, pooler, transformer.get("modality_config"))


def _read_if_present(path: Path) -> dict[str, Any]:
    return read_object(path) if path.exists() else {}


def pooling_of(classes: Sequence[str], config: Mapping[str, Any], modalities: object) -> Pooling | None:
    """Return the pooling of a model whose steps have these class names.

    Return None if no step follows the transformer, because it is then not an embedding model.
    """
    if set(classes) <= {"Transformer"}:
        return None

    modes = _pooling_modes(config)
    pooling_type = _TYPES.get(modes[0]) if len(modes) == 1 else None

    unknown = [f"a {name} step" for name in classes if name not in ("Transformer", "Pooling", "Normalize")]
    if pooling_type is None:
        mode_names = " and ".join(modes) or "of a missing config"
        unknown.append(f"the pooling mode {mode_names}")
    if config.get("include_prompt") is False:
        unknown.append("include_prompt=False")

    as_chat = isinstance(modalities, dict) and "message" in modalities
    return Pooling(pooling_type, normalized="Normalize" in classes, as_chat=as_chat, unknown=tuple(unknown))


def _pooling_modes(config: Mapping[str, Any]) -> list[str]:
    named = config.get("pooling_mode") or []
    if not isinstance(named, list | tuple):
        named = [named]
    modes = [str(mode) for mode in named]

    for key, value in config.items():  # older versions have a switch for each mode
        if key.startswith("pooling_mode_") and value is True:
            modes.append(key.removeprefix("pooling_mode_"))
    return modes
