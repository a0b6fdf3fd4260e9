"""Which kinds of conversation the training data has. Only that answer leaves this module, and no row does."""

import random
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from servable_lora.formats.chat_templates import CONVERSATIONS, PLAIN, WITH_TOOLS, Chat
from servable_lora.text import common_start

MOST_ROWS, MOST_CHARACTERS = 100_000, 20_000_000
_BATCH = 100
_ENOUGH_PLAIN_ROWS = 1000
"""If so many random rows have no conversation, the data counts as plain text."""
_TEXT_COLUMNS = ("prompt", "completion", "chosen", "text")
_MASK = re.compile(r"(mask|labels|position_ids)$")
_SYSTEM, _REASONING = "a system turn", "a reasoning turn"
_THOUGHT = re.compile(r"<think>\s*(?!</think>)\S")
_WORD = "Qzq"

Row = Mapping[str, Any]
InData = dict[str, bool | None]
"""For each of `CONVERSATIONS`, whether the data has one of that kind. None where that is not known."""


def find_kinds(
    dataset: object, wanted: Collection[str], text_of: Callable[[Chat], str | None], decode: Callable[[Any], str]
) -> InData:
    """Read rows until each wanted kind is found. A kind counts as absent only if all rows were read.

    `text_of` gives training's prompt for a conversation, and `decode` the text of token ids.
    """
    count, read = _reader(dataset)
    if not count:
        return dict.fromkeys(CONVERSATIONS)
    places = random.Random(0).sample(range(count), min(count, MOST_ROWS))  # mixed data sets often take turns
    found: InData = dict.fromkeys(CONVERSATIONS, False)
    done = characters = 0
    while done < len(places) and characters < MOST_CHARACTERS and not all(found[name] for name in wanted):
        rows = read(places[done : done + _BATCH])
        texts = [_text(row, decode) for row in rows]
        done += _BATCH
        characters += sum(map(len, texts))
        for name, is_there in _kinds_of(rows, texts, text_of).items():
            if is_there is not False and not found[name]:
                found[name] = is_there
        if done >= _ENOUGH_PLAIN_ROWS and found[PLAIN[0]] is False:
            break
    if done >= count or found[PLAIN[0]] is False:
        return found
    return {name: is_there or None for name, is_there in found.items()}


def _reader(dataset: Any) -> tuple[int, Callable[[list[int]], list[Row]]]:
    """How many rows there are, and how to read some. Other data sets count as empty: reading could change training."""
    for _ in range(3):
        dataset = getattr(dataset, "dataset", dataset)  # ms-swift wraps its rows
    library = sys.modules.get("datasets")
    if library and isinstance(dataset, library.Dataset):
        plain = dataset.with_format(None)  # without the user's transform
        columns = [name for name, kind in plain.features.items() if not (_is_media(kind) or _MASK.search(name))]
        table = plain.select_columns(columns)
        return len(table), table.__getitems__
    rows = dataset if type(dataset) in (list, tuple) and dataset and isinstance(dataset[0], Mapping) else []
    return len(rows), lambda places: [rows[place] for place in places]


def _kinds_of(rows: Sequence[Row], texts: Sequence[str], text_of: Callable[[Chat], str | None]) -> InData:
    if any(map(_messages, rows)):
        return _by_messages(rows)
    return _by_text(texts, text_of) if any(texts) else dict.fromkeys(CONVERSATIONS)


def _is_media(feature: object) -> bool:
    return bool(re.search(r"\b(Image|Audio|Video|Pdf|Array\dD)\(", repr(feature)))


def _messages(row: Row) -> list[Row]:
    lists = (value for value in row.values() if isinstance(value, list))
    return [each for value in lists if value and isinstance(value[0], dict) for each in value if "role" in each]


def _text(row: Row, decode: Callable[[Any], str]) -> str:
    if messages := _messages(row):
        return str(messages)
    ids = next((row[name] for name in row if name.endswith("input_ids") or name == "prompt_ids"), None)
    if ids is not None:
        return decode(ids)
    return "".join(row[name] for name in _TEXT_COLUMNS if isinstance(row.get(name), str))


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
    """For rows that are text or tokens already. A kind shows in the text that the template puts around it."""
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
