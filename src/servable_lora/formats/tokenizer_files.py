"""What a saved tokenizer's files say, without loading it."""

import contextlib
import hashlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from servable_lora.errors import ReadError
from servable_lora.formats.small_files import read_small

TEMPLATE_FILE = "chat_template.jinja"
SMALL_FILES = ("tokenizer_config.json", TEMPLATE_FILE, "chat_template.json")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
FILES = (*SMALL_FILES, *_VOCABULARIES, "merges.txt", "special_tokens_map.json", "added_tokens.json")


@dataclass(frozen=True)
class Tokenizer:
    added_tokens: dict[str, int]
    eos_token: str | None
    templates: tuple[str, ...]
    """The SHA-256 of each chat template, the one that transformers prefers first."""
    has_template_file: bool
    has_vocabulary: bool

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
    eos_token: _Token | str | None = None
    chat_template: list[_NamedTemplate] | str | None = None

    @property
    def template(self) -> str | None:
        if isinstance(self.chat_template, list):
            return next((each.template for each in self.chat_template if each.name == "default"), None)
        return self.chat_template


def read_tokenizer(folder: Path) -> Tokenizer | None:
    """None if the folder has none. A damaged file counts as absent: vLLM does not read an adapter's."""
    if not any((folder / name).is_file() for name in (*SMALL_FILES, *_VOCABULARIES)):
        return None
    config = _decode(folder / "tokenizer_config.json")
    added = {token.content: number for number, token in config.added_tokens_decoder.items()}
    added = added or {token.content: token.id for token in _decode(folder / "tokenizer.json").added_tokens}
    in_file = None
    with contextlib.suppress(ReadError, UnicodeError):
        in_file = read_small(folder / TEMPLATE_FILE).decode()
    texts = filter(None, [in_file, config.template, _decode(folder / "chat_template.json").template])
    digests = (hashlib.sha256(text.replace("\r\n", "\n").removesuffix("\n").encode()).hexdigest() for text in texts)
    return Tokenizer(
        added_tokens=added,
        eos_token=config.eos_token.content if isinstance(config.eos_token, _Token) else config.eos_token,
        templates=tuple(dict.fromkeys(digests)),
        has_template_file=bool(in_file),
        has_vocabulary=any((folder / name).is_file() for name in _VOCABULARIES),
    )


def _decode(path: Path) -> _File:
    try:
        return msgspec.json.decode(read_small(path), type=_File)
    except (ReadError, msgspec.DecodeError, RecursionError, UnicodeError):
        return _File()
