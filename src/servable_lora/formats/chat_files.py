"""Reading the user's own conversations, in the OpenAI, ShareGPT and Alpaca layouts."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from servable_lora.errors import ReadError, UsageError
from servable_lora.formats.chat_templates import MAX_CHAT_CHARACTERS, Chat
from servable_lora.formats.small_files import read_small, refuse_placeholder
from servable_lora.storage.paths import StrPath, expanded
from servable_lora.text import some

MAX_CHATS = 16
"""How many are compared. They are taken evenly from the whole file."""

ChatSource = StrPath | Sequence[Any]
"""A JSON or JSONL file, or its rows."""
Message = dict[str, Any]

_LAYOUTS = "Give each row `messages` (OpenAI), `conversations` (ShareGPT) or `instruction` (Alpaca)."
_ONLY_JSON = "Correct it. JSON allows no comment, no ``` around it, and no comma after the last item."
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "function_call": "function_call",
    "tool": "tool",
    "observation": "tool",
    "ipython": "tool",
}
_SPACE = re.compile(r"\s*")


class OwnChat(NamedTuple):
    place: str
    """Where the file has it, such as `line 3`."""
    chat: Chat
    """As a request would send it, without the answer at its end."""
    answer: str

    @property
    def question(self) -> str:
        return str(self.chat["messages"][-1]["content"])


class _BadRowError(Exception):
    """The message continues a sentence that begins with the row's place."""


def read_chats(source: ChatSource | None) -> tuple[OwnChat, ...]:
    """Check every row, and return the conversations that will be compared."""
    if source is None:
        return ()
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        rows = _rows_in(_text_of(source), name)
    elif isinstance(source, list | tuple):
        name = "chats"
        rows = _numbered(source)
    else:
        raise UsageError("chats must be the path of a JSON or JSONL file, or a list of its rows.")

    chats = []
    for place, row in rows:
        try:
            chats.append(_own_chat(place, row))
        except _BadRowError as error:
            raise UsageError(f"In {name}, {place} {error}") from None
        except (TypeError, ValueError, LookupError, AttributeError, RecursionError):
            raise UsageError(f"In {name}, {place} is not a conversation. {_LAYOUTS}") from None
    if not chats:
        raise UsageError(f"{name} holds no conversation. {_LAYOUTS}")

    number = min(len(chats), MAX_CHATS)
    chosen = [chats[index * len(chats) // number] for index in range(number)]
    for own in chosen:
        if len(json.dumps(own.chat, ensure_ascii=False)) > MAX_CHAT_CHARACTERS:
            raise UsageError(f"In {name}, {own.place} has more than {MAX_CHAT_CHARACTERS:,} characters. Shorten it.")
    return tuple(chosen)


def _text_of(path: StrPath) -> str:
    try:
        raw = read_small(expanded(path))
        refuse_placeholder(raw, os.fspath(path))
        return raw.decode(json.detect_encoding(raw))
    except ReadError as error:
        raise UsageError(f"The chats cannot be read: {error}. Pass a JSON or JSONL file with a few of them.") from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as JSON or JSONL in UTF-8.") from None


def _rows_in(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each row with its place. The text is one list of rows, or one row after another."""
    decoder = json.JSONDecoder(strict=False)
    line = 1
    previous_start = 0
    start = _after_space(text, 0)
    while start < len(text):
        line += text.count("\n", previous_start, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            bad_line = line if text[start] == "{" else error.lineno  # a cut row shows only on the line after it
            raise UsageError(f"In {name}, line {bad_line} is not valid JSON ({error.msg}). {_ONLY_JSON}") from None
        except (ValueError, RecursionError):
            raise UsageError(f"In {name}, line {line} is nested too deeply, or has too long a number.") from None

        if isinstance(value, list) and not _is_list_of_messages(value):
            yield from _numbered(value)
        else:
            yield f"line {line}", value
        previous_start = start
        start = _after_space(text, end)


def _after_space(text: str, start: int) -> int:
    space = _SPACE.match(text, start)
    assert space is not None
    return space.end()


def _numbered(rows: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    for number, row in enumerate(rows, start=1):
        yield f"row {number}", row


def _is_list_of_messages(value: list[Any]) -> bool:
    if not value or not isinstance(value[0], dict):
        return False
    return value[0].keys() >= {"role", "content"} or value[0].keys() >= {"from", "value"}


def _own_chat(place: str, row: Any) -> OwnChat:
    if isinstance(row, list):
        row = {"messages": row}
    if any(row.get(field) for field in ("image", "images", "videos", "audios")):
        raise _BadRowError("has an image, a video or a sound. Only text is compared, so leave that row out.")

    messages = [_message(turn) for turn in _turns(row)]
    has_system_turn = any(message["role"] == "system" for message in messages)
    if row.get("system") and not has_system_turn:
        messages.insert(0, {"role": "system", "content": _text(row["system"])})

    answer = ""
    while messages and messages[-1]["role"] == "assistant":
        answer = messages.pop()["content"]
    if not any(message["role"] == "user" for message in messages):
        raise _BadRowError("has no message from the user. Add one, or leave that row out.")

    chat: Chat = {"messages": messages}
    tools = _decoded(row.get("tools") or [])
    if tools:
        chat["tools"] = [_tool(tool) for tool in tools]
    json.dumps([chat, answer], ensure_ascii=False).encode()  # fails for half of a surrogate pair, which is not text
    return OwnChat(place, chat, answer)


def _turns(row: dict[str, Any]) -> list[Message]:
    for field in ("messages", "conversations", "conversation"):
        if row.get(field):
            return list(_decoded(row[field]))

    chosen = row.get("chosen")
    if isinstance(chosen, list) and any(turn.get("role") == "user" for turn in chosen):
        prompt = row.get("prompt")
        is_whole = not isinstance(prompt, list) or chosen[: len(prompt)] == prompt
        if is_whole:
            return chosen

    if row.get("prompt") and not row.get("instruction"):  # as TRL has them
        return _as_turns("user", row["prompt"]) + _as_turns("assistant", row.get("completion") or chosen)

    parts = [_text(row[field]) for field in ("instruction", "input", "context") if row.get(field)]
    if "instruction" in row and not parts:
        raise _BadRowError("has an empty instruction. Add one, or leave that row out.")
    if "instruction" not in row:
        raise _BadRowError(f"has no conversation. Its fields are: {some(list(row), 6) or 'none'}. {_LAYOUTS}")
    turns = []
    for question, answer in row.get("history") or ():
        turns += _as_turns("user", question) + _as_turns("assistant", answer)
    return (
        turns + _as_turns("user", "\n".join(parts)) + _as_turns("assistant", row.get("output") or row.get("response"))
    )


def _as_turns(role: str, value: object) -> list[Message]:
    if isinstance(value, list):
        return value
    return [{"role": role, "content": value}]


def _message(turn: Message) -> Message:
    given_role = turn.get("role") or turn["from"]
    role = _ROLES.get(given_role.strip().lower())
    if role is None:
        raise _BadRowError(f"has the role {given_role[:40]!r}. The roles are {', '.join(_ROLES)}.")
    if turn.keys().isdisjoint({"content", "value", "tool_calls"}):
        raise _BadRowError("has a message without `content` or `value`. Add its text.")
    content = _text(turn.get("content") or turn.get("value"))

    calls = turn.get("tool_calls")
    if role == "function_call":
        functions = json.loads(content)
        if isinstance(functions, dict):
            functions = [functions]
        calls = [{"function": function} for function in functions]
        role = "assistant"
        content = ""

    message: Message = {"role": role, "content": content}
    if calls:
        message["tool_calls"] = [_call(call) for call in calls]
    if role == "tool":
        message["tool_call_id"] = turn.get("tool_call_id") or "call00000"
    return message


def _text(content: object) -> str:
    if content is None:
        return ""
    if isinstance(content, str | int | float):
        return str(content)
    if not isinstance(content, list):
        raise TypeError
    if any(part["type"] != "text" for part in content):
        raise _BadRowError("has an image, a video or a sound. Only text is compared, so leave that row out.")
    return "\n".join(part["text"] for part in content)


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """Return the tool call as templates take it, with its arguments as an object."""
    function = {"name": call["function"]["name"], "arguments": _decoded(call["function"].get("arguments") or {})}
    return {"id": call.get("id") or "call00000", "type": "function", "function": function}


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool:
        return tool
    return {"type": "function", "function": tool}


def _decoded(value: Any) -> Any:
    """Data sets often hold a list or an object as a string of JSON."""
    if isinstance(value, str):
        return json.loads(value)
    return value
