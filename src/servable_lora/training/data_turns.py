"""Which kinds of conversation the training data has. Only that answer leaves this module, and no row does."""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from servable_lora.formats.chat_templates import CONVERSATIONS, PLAIN, WITH_TOOLS, Chat
from servable_lora.text import common_start

SAMPLED_ROWS = 1000
_SYSTEM, _REASONING = "a system turn", "a reasoning turn"
_THOUGHT = re.compile(r"<think>\s*(?!</think>)\S")
_WORD = "Qzq"

Row = Mapping[str, Any]
InData = dict[str, bool | None]
"""For each of `CONVERSATIONS`, whether the data has one of that kind. None where that is not known."""


def find_kinds(dataset: object, text_of: Callable[[Chat], str | None], decode: Callable[[Any], str]) -> InData:
    """`text_of` gives training's prompt for a conversation, and `decode` the text of token ids."""
    rows = _sample(dataset)
    if not rows:
        return dict.fromkeys(CONVERSATIONS)
    if any(map(_messages, rows)):
        return _by_messages(rows)
    texts = [decode(ids) for row in rows if (ids := _token_ids(row)) is not None]
    if texts:
        return _by_text(texts, text_of)
    is_plain_text = any(isinstance(rows[0].get(column), str) for column in ("prompt", "chosen", "text"))
    return dict.fromkeys(CONVERSATIONS, False if is_plain_text else None)


def _sample(dataset: Any) -> Sequence[Row]:
    """Evenly spaced rows. Any other data set is left alone, because reading it could change what training gets."""
    for _ in range(3):
        dataset = getattr(dataset, "dataset", dataset)  # ms-swift wraps its rows
    library = sys.modules.get("datasets")
    if library and isinstance(dataset, library.Dataset):
        plain = dataset.with_format(None)  # without the user's transform
        columns = [name for name, kind in plain.features.items() if not _is_media(kind)]
        places = list(range(0, len(plain), len(plain) // SAMPLED_ROWS + 1))
        table = plain.select_columns(columns)[places]
        return [dict(zip(table, values, strict=True)) for values in zip(*table.values(), strict=True)]
    if type(dataset) in (list, tuple):
        return [row for row in dataset[:: len(dataset) // SAMPLED_ROWS + 1] if isinstance(row, Mapping)]
    return []


def _is_media(feature: object) -> bool:
    return bool(re.search(r"\b(Image|Audio|Video|Pdf|Array\dD)\(", repr(feature)))


def _messages(row: Row) -> list[Row]:
    lists = (value for value in row.values() if isinstance(value, list))
    return [each for value in lists if value and isinstance(value[0], dict) for each in value if "role" in each]


def _token_ids(row: Row) -> Any:
    return next((row[name] for name in row if name.endswith("input_ids") or name == "prompt_ids"), None)


def _by_messages(rows: Sequence[Row]) -> InData:
    messages = [message for row in rows for message in _messages(row)]
    roles = {message["role"] for message in messages}
    has_tools = any(row.get("tools") for row in rows) or any(str(role).startswith("tool") for role in roles)
    has_reasoning = any(map(_has_reasoning, (message for row in rows for message in _history(row))))
    found: InData = {_SYSTEM: "system" in roles, _REASONING: has_reasoning}
    return found | dict.fromkeys(PLAIN, True) | dict.fromkeys(WITH_TOOLS, has_tools)


def _history(row: Row) -> list[Row]:
    """The messages before the last question. A prompt never holds those after it."""
    messages = _messages(row)
    return messages[: max((n for n, message in enumerate(messages) if message["role"] == "user"), default=0)]


def _has_reasoning(message: Row) -> bool:
    return bool(message.get("reasoning_content") or _THOUGHT.search(str(message.get("content"))))


def _by_text(texts: Sequence[str], text_of: Callable[[Chat], str | None]) -> InData:
    """For rows that are tokenized already. A kind shows in the text that the template puts around it."""
    question, system = {"role": "user", "content": _WORD}, {"role": "system", "content": _WORD}
    tool = {"name": _WORD, "description": _WORD, "parameters": {"type": "object", "properties": {}}}
    plain = text_of({"messages": [question]})
    if plain is None:
        return dict.fromkeys(CONVERSATIONS)
    start, _, before_answer = plain.partition(_WORD)
    before_answer = before_answer.partition("<think>")[0].rstrip()
    chats = [text for text in texts if before_answer in text]
    if not chats:
        return dict.fromkeys(CONVERSATIONS, False)

    with_system = text_of({"messages": [system, question]}) or ""
    with_tools = text_of({"messages": [system, question], "tools": [{"type": "function", "function": tool}]}) or ""
    histories = (text.rpartition(before_answer)[0] if before_answer else text for text in chats)
    found: InData = {
        _SYSTEM: _has_system_turn(chats, start, with_system.partition(_WORD)[0]),
        _REASONING: any(map(_THOUGHT.search, histories)),
    }
    return found | dict.fromkeys(PLAIN, True) | dict.fromkeys(WITH_TOOLS, _has_tools(chats, with_system, with_tools))


def _has_system_turn(texts: Sequence[str], usual_start: str, before_system: str) -> bool | None:
    if usual_start == before_system:
        return None
    if before_system.startswith(usual_start):
        return any(before_system in text for text in texts)
    return not all(text.startswith(usual_start) for text in texts)


def _has_tools(texts: Sequence[str], without_tools: str, with_tools: str) -> bool | None:
    added = with_tools.removeprefix(common_start(without_tools, with_tools))
    sign = added.partition(_WORD)[0][:30]
    if len(sign) < 4:
        return None
    return any(sign in text for text in texts)
