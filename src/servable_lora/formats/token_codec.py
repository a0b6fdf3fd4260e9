"""From text to token ids and back, with a saved `tokenizer.json` and without transformers."""

import functools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from servable_lora.errors import ReadError
from servable_lora.formats.small_files import read_small


class TokenCodec:
    def __init__(self, raw: bytes) -> None:
        from tokenizers import Tokenizer  # a static check should start quickly

        try:
            self._tokenizer = Tokenizer.from_buffer(raw)
        except Exception as error:  # the library raises nothing more specific
            raise ReadError(f"tokenizer.json is not a valid tokenizer file ({error})") from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))

    def token(self, token_id: int) -> str:
        """Return the token as the vocabulary spells it."""
        return str(self._tokenizer.id_to_token(token_id))

    @functools.cached_property
    def ids(self) -> dict[str, int]:
        """The id of each token, as the vocabulary spells it."""
        return dict(self._tokenizer.get_vocab())

    @functools.cached_property
    def ids_by_text(self) -> dict[str, int]:
        """The id of each token, by the text that it adds to an answer. Tokens that share a text are left out."""
        ids = list(self.ids.values())
        lead = self.encode("a")  # some tokenizers drop the space before a text's first token
        lead_length = len(self.decode(lead))
        decoded = self._tokenizer.decode_batch([[*lead, token_id] for token_id in ids], skip_special_tokens=False)
        texts = [text[lead_length:] for text in decoded]
        uses = Counter(texts)
        return {text: token_id for text, token_id in zip(texts, ids, strict=True) if uses[text] == 1}


def read_codec(folder: Path) -> TokenCodec | None:
    """Return the folder's tokenizer, or None if it has no `tokenizer.json` that can be read."""
    try:
        return _codec(read_small(folder / "tokenizer.json"))
    except ReadError:
        return None


_codec = functools.lru_cache(maxsize=2)(TokenCodec)
