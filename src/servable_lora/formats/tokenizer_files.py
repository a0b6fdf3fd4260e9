"""Read a saved tokenizer's files without loading the tokenizer."""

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
    """The SHA-256 of each chat template. The one that transformers prefers comes first."""
    has_template_file: bool
    has_vocabulary: bool
    template: str | None = field(default=None, repr=False)
    special_tokens: dict[str, str] = field(default_factory=dict)
    """The special tokens, by the names that chat templates use for them, such as `bos_token`."""
    error: str | None = None
    """Why one of its files could not be read."""
    sha256: str | None = None
    """The SHA-256 of `tokenizer.json`."""
    needs_transformers_5: bool = False

    @property
    def token_count(self) -> int | None:
        """Return one more than the highest id of an added token. This is the id that a new token would get."""
        if not self.added_tokens:
            return None
        return max(self.added_tokens.values()) + 1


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
    tokenizer_class: Any = None
    extra_special_tokens: Any = None

    @property
    def needs_transformers_5(self) -> bool:
        """Whether transformers 4 fails on it, which lacks that class and expects those tokens by their names."""
        return self.tokenizer_class == "TokenizersBackend" or isinstance(self.extra_special_tokens, list)

    @property
    def template(self) -> str | None:
        if not isinstance(self.chat_template, list):
            return self.chat_template
        for named in self.chat_template:
            if named.name == "default":
                return named.template
        return None


def read_tokenizer(folder: Path) -> Tokenizer | None:
    """Return what the folder's tokenizer files say, or None if the folder has no tokenizer."""
    present = [name for name in (*SMALL_FILES, *VOCABULARIES) if os.path.lexists(folder / name)]
    if not present:
        return None

    to_read = present
    if "tokenizer.json" in present:
        to_read = [name for name in present if name in SMALL_FILES or name == "tokenizer.json"]

    files = dict.fromkeys(FILES, _File())
    errors = []
    sha256 = None
    for name in to_read:
        try:
            raw = read_small(folder / name)
            files[name] = _decode(name, raw)
        except ReadError as error:
            errors.append(str(error))
            continue
        if name == "tokenizer.json":
            sha256 = hashlib.sha256(raw).hexdigest()

    config = files["tokenizer_config.json"]
    added = {token.content: token_id for token_id, token in config.added_tokens_decoder.items()}
    if not added:
        added = {token.content: token.id for token in files["tokenizer.json"].added_tokens}
    template_files = (files[TEMPLATE_FILE], config, files["chat_template.json"])
    templates = [file.template for file in template_files if file.template]
    special = _special_tokens(config)

    return Tokenizer(
        added_tokens=added,
        eos_token=special.get("eos_token"),
        templates=tuple(dict.fromkeys(map(template_digest, templates))),
        has_template_file=bool(files[TEMPLATE_FILE].template),
        has_vocabulary=any(name in present for name in VOCABULARIES),
        template=next(iter(templates), None),
        special_tokens=special,
        error=next(iter(errors), None),
        sha256=sha256,
        needs_transformers_5=config.needs_transformers_5,
    )


def for_transformers_4_too(content: bytes) -> bytes:
    """Return a `tokenizer_config.json` that transformers 4 and 5 both read as the same tokenizer."""
    config = decode_object(content, "tokenizer_config.json")
    if not _decode("tokenizer_config.json", content).needs_transformers_5:
        return content

    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    return f"{json.dumps(config, indent=2)}\n".encode()


def rewrite_for_transformers_4(folder: Path) -> None:
    """Do that to the file in a folder that is being written, if it has one."""
    path = folder / "tokenizer_config.json"
    if path.is_file():
        path.write_bytes(for_transformers_4_too(read_small(path)))


def _special_tokens(config: _File) -> dict[str, str]:
    tokens = {}
    for name in ("bos_token", "eos_token", "pad_token", "unk_token"):
        token = getattr(config, name)
        if isinstance(token, _Token):
            tokens[name] = token.content
        elif token:
            tokens[name] = token
    return tokens


def template_digest(text: str) -> str:
    """Return the SHA-256 of a template as Jinja reads it: all line ends are alike, and the last one is dropped."""
    normalized = text.replace("\r\n", "\n").removesuffix("\n")
    return hashlib.sha256(normalized.encode(errors="replace")).hexdigest()


def _decode(name: str, raw: bytes) -> _File:
    refuse_placeholder(raw, name)
    try:
        if name == TEMPLATE_FILE:
            return _File(chat_template=raw.decode())
        if name == "tokenizer.json":
            return msgspec.json.decode(raw, type=_File)
        if name in SMALL_FILES:
            return msgspec.convert(decode_object(raw, name), _File, str_keys=True)
        return _File()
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
        """Return the special token that this step, or a step inside it, adds at the end of a text."""
        if self.single:
            token: str | None = self.single[-1].get("SpecialToken", {}).get("id")
            if token:
                return token
        for processor in self.processors:
            if processor.appended:
                return processor.appended
        return None


class _Pipeline(msgspec.Struct):
    model: _Model
    normalizer: Any = None
    pre_tokenizer: Any = None
    post_processor: "_PostProcessor | None" = None


class Vocabulary(msgspec.Struct, frozen=True):
    ids: dict[str, int]
    """The id of each token. The added tokens are not included."""
    steps: str
    """The SHA-256 of the rules by which text becomes tokens."""
    appended: str | None = None
    """The special token that it adds at the end of a text."""


def read_vocabulary(folder: Path) -> Vocabulary | None:
    """Return the folder's vocabulary, or None if it has no `tokenizer.json` that can be read."""
    try:
        return _vocabulary(read_small(folder / "tokenizer.json"))
    except (ReadError, msgspec.DecodeError, RecursionError, UnicodeError):
        return None


@functools.lru_cache(maxsize=2)
def _vocabulary(raw: bytes) -> Vocabulary:
    pipeline = msgspec.json.decode(raw, type=_Pipeline)
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in pipeline.model.merges]
    steps = json.dumps([merges, pipeline.normalizer, pipeline.pre_tokenizer], sort_keys=True)

    ids = pipeline.model.vocab
    if isinstance(ids, list):  # pairs of a token and its score, in the order of their ids
        ids = {token: token_id for token_id, (token, _score) in enumerate(ids)}

    appended = pipeline.post_processor.appended if pipeline.post_processor else None
    return Vocabulary(ids, hashlib.sha256(steps.encode()).hexdigest(), appended)
