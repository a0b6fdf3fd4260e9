"""Change the server's tokenizer, where no chat template alone gives the ids that training used.

LLaMA-Factory and ms-swift tokenize each message on its own, and a server tokenizes the whole prompt. Where a token
would span two pieces, the same text then gives other ids. So the template puts a mark after each piece, and the
server's tokenizer splits there and drops the mark.

sentence-transformers puts each text into the chat template, and a server does not do that with a request's `input`.
So the server's tokenizer adds the template's tokens around a text, as it would add a BOS.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

from servable_lora.training.patching import replaced

Files = dict[str, bytes]
MARK = "\ufdd0"
"""Unicode reserves this code point for a program's internal use, so no text has it."""


def marked_text(tokenizer: Any, encode: Callable[[], Sequence[int]]) -> str:
    """Return the text of the ids that `encode` gives, with `MARK` after each piece that it has tokenized."""
    pieces: dict[tuple[int, ...], str] = {}
    encode_plus = tokenizer._encode_plus  # both `encode` and a call of the tokenizer come here

    def encode_and_record(text: object, *args: Any, **options: Any) -> Any:
        encoded = encode_plus(text, *args, **options)
        if isinstance(text, str) and isinstance(encoded["input_ids"], list) and encoded["input_ids"]:
            pieces[tuple(encoded["input_ids"])] = text
        return encoded

    with replaced(tokenizer, "_encode_plus", encode_and_record):
        ids = tuple(encode())

    text = ""
    longest_first = sorted(pieces, key=len, reverse=True)
    while ids:
        piece = _piece_at(ids, 0, longest_first)
        if piece is None:  # a token that the framework has added by its id, or a piece that it has cut
            piece = _until_next_piece(ids, longest_first)
            text += tokenizer.decode(piece)
        else:
            text += pieces[piece] + MARK
        ids = ids[len(piece) :]
    return text


def _piece_at(ids: tuple[int, ...], start: int, pieces: Sequence[tuple[int, ...]]) -> tuple[int, ...] | None:
    """Return the first of `pieces` that occurs in `ids` at `start`, or None if none does."""
    for piece in pieces:
        if ids[start : start + len(piece)] == piece:
            return piece
    return None


def _until_next_piece(ids: tuple[int, ...], pieces: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    for start in range(1, len(ids)):
        if _piece_at(ids, start, pieces) is not None:
            return ids[:start]
    return ids


def splitting_at_marks(files: Files) -> Files | None:
    """Return a tokenizer's saved files, changed so that it splits at each mark, or None without a tokenizer.json."""
    if "tokenizer.json" not in files:
        return None

    steps = [{"type": "Split", "pattern": {"String": MARK}, "behavior": "Removed", "invert": False}]
    pre_tokenizer = json.loads(files["tokenizer.json"])["pre_tokenizer"]
    if pre_tokenizer:
        if pre_tokenizer.get("prepend_scheme") == "first":  # SentencePiece put a space before each piece
            pre_tokenizer["prepend_scheme"] = "always"
        steps.append(pre_tokenizer)
    return _with_steps(files, pre_tokenizer={"type": "Sequence", "pretokenizers": steps})


def wrapping_each_text(files: Files, before: Sequence[int], after: Sequence[int]) -> Files | None:
    """Return a tokenizer's saved files, changed so that it adds these ids as the special tokens around a text.

    Return None without a tokenizer.json.
    """
    if "tokenizer.json" not in files:
        return None

    parts = {"before": before, "after": after}
    special_tokens = {name: {"id": name, "ids": list(ids), "tokens": [name] * len(ids)} for name, ids in parts.items()}
    opening = {"SpecialToken": {"id": "before", "type_id": 0}}
    closing = {"SpecialToken": {"id": "after", "type_id": 0}}
    first_text = {"Sequence": {"id": "A", "type_id": 0}}
    second_text = {"Sequence": {"id": "B", "type_id": 0}}
    post_processor = {
        "type": "TemplateProcessing",
        "single": [opening, first_text, closing],
        "pair": [opening, first_text, second_text, closing],
        "special_tokens": special_tokens,
    }
    return _with_steps(files, post_processor=post_processor)


def _with_steps(files: Files, **steps: object) -> Files:
    pipeline = json.loads(files["tokenizer.json"]) | steps | {"truncation": None, "padding": None}
    # A model's own tokenizer class builds its steps anew, and this one reads them from the file.
    config = json.loads(files["tokenizer_config.json"]) | {"tokenizer_class": "PreTrainedTokenizerFast"}
    for name in ("auto_map", "add_bos_token", "add_eos_token"):
        config.pop(name, None)
    changed = {"tokenizer.json": pipeline, "tokenizer_config.json": config}
    return files | {name: json.dumps(content, ensure_ascii=False).encode() for name, content in changed.items()}
