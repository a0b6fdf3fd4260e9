"""What a saved tokenizer's files say, without loading it."""

import functools
import hashlib
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from servable_lora.errors import ReadError
from servable_lora.formats.small_files import decode_object, read_small, refuse_placeholder

TEMPLATE_FILE = "chat_template.jinja"
SMALL_FILES = ("tokenizer_config.json", TEMPLATE_FILE, "chat_template.json")
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
FILES = (*SMALL_FILES, *VOCABULARIES, "merges.txt", "special_tokens_map.json", "added_tokens.json")


@dataclass(frozen=True)
class Tokenizer:
    added_tokens: dict[str, int]
    eos_token: str | None
    templates: tuple[str, ...]
    """The SHA-256 of each chat template, the one that transformers prefers first."""
    has_template_file: bool
    has_vocabulary: bool
    template: str | None = field(default=None, repr=False)
    special_tokens: dict[str, str] = field(default_factory=dict)
    """By the names under which templates get them, such as `bos_token`."""
    error: str | None = None
    """Why one of its files could not be read."""
    sha256: str | None = None
    """Of `tokenizer.json`."""

    @property
    def token_count(self) -> int | None:
        """One more than the highest id of an added token, which is where a new token would be."""
        return max(self.added_tokens.values()) + 1 if self.added_tokens else None


class _Token(msgspec.Struct):
    content: str
    id: int = 0


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _File(msgspec.Struct):
    added_tokens: list[_Token] = []  # in tokenizer.json
    added_tokens_decoder: dict[int, _Token] = {}  # in tokenizer_config.json, up to transformers 4
    bos_token: _Token | str | None = None
    eos_token: _Token | str | None = None
    pad_token: _Token | str | None = None
    unk_token: _Token | str | None = None
    chat_template: list[_NamedTemplate] | str | None = None

    @property
    def template(self) -> str | None:
        if isinstance(self.chat_template, list):
            return next((each.template for each in self.chat_template if each.name == "default"), None)
        return self.chat_template


def read_tokenizer(folder: Path) -> Tokenizer | None:
    """None if the folder has none."""
    present = [name for name in (*SMALL_FILES, *VOCABULARIES) if os.path.lexists(folder / name)]
    if not present:
        return None
    files, errors, sha256 = dict.fromkeys(FILES, _File()), [], None
    for name in (name for name in present if name not in VOCABULARIES[1:] or "tokenizer.json" not in present):
        try:
            files[name] = _decode(name, raw := read_small(folder / name))
            sha256 = hashlib.sha256(raw).hexdigest() if name == "tokenizer.json" else sha256
        except ReadError as error:
            errors.append(str(error))
    config = files["tokenizer_config.json"]
    added = {token.content: number for number, token in config.added_tokens_decoder.items()}
    texts = [text for file in (files[TEMPLATE_FILE], config, files["chat_template.json"]) if (text := file.template)]
    tokens = {name: getattr(config, name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
    special = {name: getattr(token, "content", token) for name, token in tokens.items() if token}
    return Tokenizer(
        added_tokens=added or {token.content: token.id for token in files["tokenizer.json"].added_tokens},
        eos_token=special.get("eos_token"),
        templates=tuple(dict.fromkeys(map(template_digest, texts))),
        has_template_file=bool(files[TEMPLATE_FILE].template),
        has_vocabulary=any(name in present for name in VOCABULARIES),
        template=next(iter(texts), None),
        special_tokens=special,
        error=next(iter(errors), None),
        sha256=sha256,
    )


def template_digest(text: str) -> str:
    """Jinja makes no difference between line ends, and drops the last."""
    return hashlib.sha256(text.replace("\r\n", "\n").removesuffix("\n").encode(errors="replace")).hexdigest()


def _decode(name: str, raw: bytes) -> _File:
    refuse_placeholder(raw, name)
    try:
        if name == TEMPLATE_FILE:
            return _File(chat_template=raw.decode())
        if name == "tokenizer.json":
            return msgspec.json.decode(raw, type=_File)
        return msgspec.convert(decode_object(raw, name), _File, str_keys=True) if name in SMALL_FILES else _File()
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise ReadError(f"{name} is not a valid tokenizer file ({error})") from None


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]] = {}
    merges: list[str | tuple[str, str]] = []


class _PostProcessor(msgspec.Struct):
    single: list[dict[str, dict[str, Any]]] = []
    processors: "list[_PostProcessor]" = []

    @property
    def appended(self) -> str | None:
        own = self.single[-1].get("SpecialToken", {}).get("id") if self.single else None
        return own or next((each.appended for each in self.processors if each.appended), None)


class _Pipeline(msgspec.Struct):
    model: _Model
    normalizer: Any = None
    pre_tokenizer: Any = None
    post_processor: "_PostProcessor | None" = None


class Vocabulary(msgspec.Struct, frozen=True):
    ids: dict[str, int]
    """Without the added tokens."""
    steps: str
    """The SHA-256 of the rules by which text becomes tokens."""
    appended: str | None = None
    """The special token that it adds at the end of a text."""


def read_vocabulary(folder: Path) -> Vocabulary | None:
    """None without a `tokenizer.json` that can be read."""
    try:
        return _vocabulary(read_small(folder / "tokenizer.json"))
    except (ReadError, msgspec.DecodeError, RecursionError, UnicodeError):
        return None


@functools.lru_cache(maxsize=2)
def _vocabulary(raw: bytes) -> Vocabulary:
    found = msgspec.json.decode(raw, type=_Pipeline)
    vocab, merges = (
        found.model.vocab,
        [each if isinstance(each, str) else " ".join(each) for each in found.model.merges],
    )
    steps = json.dumps([merges, found.normalizer, found.pre_tokenizer], sort_keys=True)
    ids = vocab if isinstance(vocab, dict) else {token: number for number, (token, _) in enumerate(vocab)}
    appended = found.post_processor.appended if found.post_processor else None
    return Vocabulary(ids, hashlib.sha256(steps.encode()).hexdigest(), appended)
