"""Find which kinds of conversation the training data has. It never reads through the data loader."""

import random
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from servable_lora.formats.chat_templates import CONVERSATIONS, PLAIN, WITH_TOOLS, Chat
from servable_lora.text import common_start

MOST_ROWS = 100_000
MOST_CHARACTERS = 20_000_000
SHORTEST_VALUE = 12
"""A shorter text may be in a field and in the fixed frame by chance."""
_BATCH = 100
_ENOUGH_PLAIN_ROWS = 1000
"""If so many random rows have no conversation, the data counts as plain text."""
_TEXT_COLUMNS = ("prompt", "completion", "chosen", "text")
_MASK = re.compile(r"(mask|labels|position_ids)$")
_SYSTEM = "a system turn"
_REASONING = "a reasoning turn"
_THOUGHT = re.compile(r"<think>\s*(?!</think>)\S")
_WORD = "Qzq"

Row = Mapping[str, Any]
InData = dict[str, bool | None]
"""For each of `CONVERSATIONS`, whether the data has one of that kind. None where that is not known."""


def find_kinds(
    dataset: object, wanted: Collection[str], text_of: Callable[[Chat], str | None], decode: Callable[[Any], str]
) -> InData:
    """Read rows until each wanted kind is found. A kind counts as absent only if all rows were read.

    `text_of` returns the prompt that training uses for a conversation, and `decode` returns the text of token ids.
    """
    row_count, read_rows = _reader(dataset)
    if not row_count:
        return dict.fromkeys(CONVERSATIONS)

    # The order is random, because the sources of a mixed data set often take turns.
    indices = random.Random(0).sample(range(row_count), min(row_count, MOST_ROWS))
    kinds: InData = dict.fromkeys(CONVERSATIONS, False)
    rows_read = 0
    characters_read = 0
    while rows_read < len(indices) and characters_read < MOST_CHARACTERS:
        if all(kinds[name] for name in wanted):
            break

        rows = read_rows(indices[rows_read : rows_read + _BATCH])
        texts = [_text(row, decode) for row in rows]
        rows_read += _BATCH
        characters_read += sum(map(len, texts))

        for name, is_there in _kinds_of(rows, texts, text_of).items():
            if is_there is not False and not kinds[name]:
                kinds[name] = is_there
        if rows_read >= _ENOUGH_PLAIN_ROWS and kinds[PLAIN[0]] is False:
            break

    is_plain_text = kinds[PLAIN[0]] is False
    if rows_read >= row_count or is_plain_text:
        return kinds
    return {name: is_there or None for name, is_there in kinds.items()}


def first_rows(dataset: Any, number: int) -> list[Row]:
    """Return the first rows with all their columns. As in `find_kinds`, most kinds of data set count as empty."""
    row_count, read_rows = _reader(dataset, with_media=True)
    if not row_count:
        return []
    return read_rows(list(range(min(number, row_count))))


def token_counts(dataset: Any) -> list[int]:
    """Return the lengths of some random rows, if the data set holds token ids."""
    row_count, read_rows = _reader(dataset)
    if not row_count:
        return []
    rows = read_rows(random.Random(0).sample(range(row_count), min(row_count, _BATCH)))
    return [len(row["input_ids"]) for row in rows if isinstance(row.get("input_ids"), list)]


def has_no_system_turns(rows: Sequence[Row]) -> bool:
    """Whether these rows show that the data itself has no system prompts. Packing has dropped the original columns."""
    if not rows or any("seq_lengths" in row or any("system" in name for name in row) for row in rows):
        return False
    return not any(message["role"] == "system" for row in rows for message in _messages(row))


def field_values(rows: Sequence[Row]) -> list[str]:
    """Return the longer texts in these rows' own fields. A `text` column holds whole rows, with their format."""
    values = []
    for row in rows:
        values += [value for name, value in row.items() if name != "text"]
        values += [message.get("content") for message in _messages(row)]
    return [value.strip() for value in values if isinstance(value, str) and len(value.strip()) >= SHORTEST_VALUE]


def _reader(dataset: Any, *, with_media: bool = False) -> tuple[int, Callable[[list[int]], list[Row]]]:
    """Return the number of rows, and a function that reads rows by their indices.

    Only a `datasets.Dataset`, a list or a tuple is read. Any other data set counts as empty, because reading it could
    change training.
    """
    for _ in range(3):
        dataset = getattr(dataset, "dataset", dataset)  # ms-swift wraps its rows

    library = sys.modules.get("datasets")
    if library and isinstance(dataset, library.Dataset):
        plain = dataset.with_format(None)  # without the user's transform
        if with_media:
            return len(plain), plain.__getitems__
        columns = [name for name, kind in plain.features.items() if not (_is_media(kind) or _MASK.search(name))]
        table = plain.select_columns(columns)
        return len(table), table.__getitems__

    rows: Sequence[Row] = []
    if type(dataset) in (list, tuple) and dataset and isinstance(dataset[0], Mapping):
        rows = dataset
    return len(rows), lambda indices: [rows[index] for index in indices]


def _kinds_of(rows: Sequence[Row], texts: Sequence[str], text_of: Callable[[Chat], str | None]) -> InData:
    if any(_messages(row) for row in rows):
        return _by_messages(rows)
    if any(texts):
        return _by_text(texts, text_of)
    return dict.fromkeys(CONVERSATIONS)


def _is_media(feature: object) -> bool:
    return bool(re.search(r"\b(Image|Audio|Video|Pdf|Array\dD)\(", repr(feature)))


def _messages(row: Row) -> list[Row]:
    messages: list[Row] = []
    for value in row.values():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            messages += [item for item in value if "role" in item]
    return messages


def _text(row: Row, decode: Callable[[Any], str]) -> str:
    messages = _messages(row)
    if messages:
        return str(messages)

    ids = _token_ids(row)
    if ids is not None:
        return decode(ids)
    return "".join(row[name] for name in _TEXT_COLUMNS if isinstance(row.get(name), str))


def _token_ids(row: Row) -> object:
    """Return the value of the first column that holds token ids, or None if there is no such column."""
    for name in row:
        if name.endswith("input_ids") or name == "prompt_ids":
            return row[name]
    return None


def _by_messages(rows: Sequence[Row]) -> InData:
    """Find the kinds in rows that hold lists of messages."""
    roles: set[object] = set()
    for row in rows:
        roles.update(message["role"] for message in _messages(row))

    has_tools = any(row.get("tools") for row in rows) or any(str(role).startswith("tool") for role in roles)
    has_reasoning = any(_has_reasoning(message) for row in rows for message in _history(row))
    kinds: InData = {_SYSTEM: "system" in roles, _REASONING: has_reasoning}
    return kinds | dict.fromkeys(PLAIN, True) | dict.fromkeys(WITH_TOOLS, has_tools)


def _history(row: Row) -> list[Row]:
    """Return the messages before the last question. A prompt never holds those after it."""
    messages = _messages(row)
    questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
    last_question = max(questions, default=0)
    return messages[:last_question]


def _has_reasoning(message: Row) -> bool:
    return bool(message.get("reasoning_content") or _THOUGHT.search(str(message.get("content"))))


def _by_text(texts: Sequence[str], text_of: Callable[[Chat], str | None]) -> InData:
    """Find the kinds in rows that are already text or tokens, by the text that the template puts around each kind."""
    question = {"role": "user", "content": _WORD}
    system = {"role": "system", "content": _WORD}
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
    histories: Iterable[str] = chats
    if before_answer:
        histories = (text.rpartition(before_answer)[0] for text in chats)

    kinds: InData = {
        _SYSTEM: _has_system_turn(chats, start, with_system.partition(_WORD)[0]),
        _REASONING: any(_THOUGHT.search(history) for history in histories),
    }
    has_tools = _has_tools(chats, with_system, with_tools)
    return kinds | dict.fromkeys(PLAIN, True) | dict.fromkeys(WITH_TOOLS, has_tools)


def _has_system_turn(texts: Sequence[str], usual_start: str, before_system: str) -> bool | None:
    """Whether any text has a system turn. None if the template's text does not show it."""
    if usual_start == before_system:
        return None
    if before_system.startswith(usual_start):
        return any(before_system in text for text in texts)
    return not all(text.startswith(usual_start) for text in texts)


def _has_tools(texts: Sequence[str], without_tools: str, with_tools: str) -> bool | None:
    """Whether any text offers tools. None if the template adds too little text for tools to recognize them."""
    added = with_tools.removeprefix(common_start(without_tools, with_tools))
    marker = added.partition(_WORD)[0][:30]
    if len(marker) < 4:
        return None
    return any(marker in text for text in texts)
