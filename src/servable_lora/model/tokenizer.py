"""The size of a saved tokenizer, without loading it."""

from pathlib import Path

import msgspec


class _Token(msgspec.Struct):
    id: int


class _AddedTokens(msgspec.Struct):
    added_tokens: list[_Token] = []  # in tokenizer.json
    added_tokens_decoder: dict[int, msgspec.Raw] = {}  # in tokenizer_config.json, up to transformers 4


def read_token_count(folder: Path) -> int | None:
    """One more than the highest id of an added token, which is where a new token would be. None if unknown."""
    for path in (folder / "tokenizer_config.json", folder / "tokenizer.json"):
        if not path.is_file():
            continue
        try:
            found = msgspec.json.decode(path.read_bytes(), type=_AddedTokens)
        except (OSError, msgspec.DecodeError, RecursionError, UnicodeError):
            continue  # vLLM does not read these files, so their state is no fault of the adapter's
        if ids := [*(token.id for token in found.added_tokens), *found.added_tokens_decoder]:
            return max(ids) + 1
    return None
